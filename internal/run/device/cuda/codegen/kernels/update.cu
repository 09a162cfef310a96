// prim.Rule.Apply. Moments that the rule does not keep are null; for SGD, gain1 is the momentum.
const T factor = *scale;
if (factor != factor) return;
T m = first ? first[point] : 0, v = second ? second[point] : 0;
const T w = weights[point] * shrink;
T g = grads[point] * factor + decay * w;
if (adam) {
  m += gain1 * (g - m);
  v = keep * v + gain2 * g * g;
  g = m / (fn_sqrt(v) * unbias + epsilon);
} else if (gain1 != 0) {
  m = gain1 * m + g;
  g = nesterov ? g + gain1 * m : m;
}
weights[point] = w - rate * g;
if (first) first[point] = m;
if (second) second[point] = v;
