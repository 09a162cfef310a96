// prim.Rule.Apply. Moments that the rule does not keep are null.
const T factor = *scale;
if (factor != factor) return;
T m = first ? first[point] : 0, v = second ? second[point] : 0;
const T w = weights[point] * shrink;
T g = grads[point] * factor + decay * w;
if (adam) {
  m += gain1 * (g - m);
  v = beta2 * v + gain2 * g * g;
  g = m / (fn_sqrt(v) / correction2 + epsilon);
} else if (momentum != 0) {
  m = momentum * m + g;
  g = nesterov ? g + momentum * m : m;
}
weights[point] = w - rate * g;
if (first) first[point] = m;
if (second) second[point] = v;
