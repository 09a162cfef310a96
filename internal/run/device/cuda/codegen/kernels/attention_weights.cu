// Each row of scores has 2^lane_bits neighbouring threads. Threads beyond the
// last row take no values, but must meet every barrier.
__shared__ T tree[THREADS];
const int thread = (int)threadIdx.x, lanes = 1 << lane_bits, lane = thread & (lanes - 1);
const I place = (I)block * (THREADS >> lane_bits) + (thread >> lane_bits);
const I row = place < rows ? place : 0, end = place < rows ? keys : 0;
I sample = first_row + row;
const I query = PEEL(sample, queries), head = PEEL(sample, heads);
const I last_seen = offset ? query + (I)*offset : keys;
const I seen = last_seen < end ? last_seen + 1 : end;
scores += row * keys;
if (slopes) slopes += row * keys;

// combine gives every lane of the row the maximum, or the sum, of their values.
const auto combine = [&](T value, bool maximum) {
  __syncthreads();
  tree[thread] = value;
  for (int half = lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane < half) tree[thread] = maximum ? fn_max(tree[thread], tree[thread + half]) : tree[thread] + tree[thread + half];
  }
  __syncthreads();
  return tree[thread - lane];
};
const auto dropped = [&](T x, I s) {
  if (kept == 1) return x;
  return uniform<T>(key, (u64)(first_row + row) * (u64)keys + (u64)s) < kept ? x / kept : (T)0;
};

T top = lowest<T>();
for (I s = lane; s < seen; s += lanes) {
  const T x = MASKED(scores[s] * scale);
  scores[s] = x;
  top = fn_max(top, x);
}
top = combine(top, true);
if (top == lowest<T>()) top = 0;  // the query sees no key, and all its weights are 0

T total = 0, mean_slope = 0;
for (I s = lane; s < seen; s += lanes) {
  const T e = fn_exp(scores[s] - top);
  scores[s] = e;
  total += e;
  if (slopes) mean_slope += e * dropped(slopes[s], s);
}
total = combine(total, false);
if (total == 0) total = 1;
if (slopes) mean_slope = combine(mean_slope, false) / total;

for (I s = lane; s < end; s += lanes) {
  const T weight = s < seen ? scores[s] / total : 0;
  scores[s] = dropped(weight, s);
  if (slopes) slopes[s] = s < seen ? scale * GATE * weight * (dropped(slopes[s], s) - mean_slope) : 0;
}
