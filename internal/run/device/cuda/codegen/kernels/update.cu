// prim.Rule.Apply. Moments that the rule does not keep are null; for SGD, gain1 is the momentum.
const T factor = *scale;
if (factor != factor) return;
EACH_ELEMENT(at) {
  T m = first ? first[at] : 0, v = second ? second[at] : 0, w = weights[at], g = grads[at] * factor;
  if (rmsprop) {
    m = m * keep + g * g * gain2;
  } else {
    if (l1 != 0) g += fn_sign(w) * l1;
    if (l2 != 0) g += w * l2;
    g *= perBatch;
  }
  if (limit != 0) g = g > limit ? limit : g < -limit ? -limit : g;
  if (rmsprop) {
    w += g * -rate / fn_sqrt(m + epsilon) - w * l2;
  } else if (velocity) {
    m = m * gain1 - g * rate;
    w += m;
  } else {
    g += w * decay;
    if (adam) {
      m += (g - m) * gain1;
      v = v * keep + g * gain2 * g;
      g = m / (fn_sqrt(v) * unbias + epsilon);
    } else if (gain1 != 0) {
      m = m * gain1 + g;
      g = nesterov ? m * gain1 + g : m;
    }
    w = w * shrink - g * rate;
  }
  weights[at] = w;
  if (first) first[at] = m;
  if (second) second[at] = v;
}
#undef EACH_ELEMENT
