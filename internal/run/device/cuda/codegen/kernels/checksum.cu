// Each word is mixed with its place, and integer sums do not depend on their order.
__shared__ u32 tree[THREADS];
const int thread = (int)threadIdx.x;
u32 sum = 0;
for (I i = (I)block * THREADS + thread; i < words; i += step) sum += (u32)random_bits((u64)data[i] << 32, (u64)i);
tree[thread] = sum;
for (int half = THREADS / 2; half > 0; half /= 2) {
  __syncthreads();
  if (thread < half) tree[thread] += tree[thread + half];
}
if (thread == 0) sums[block] = tree[0];
