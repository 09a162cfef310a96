// Each thread has a run of the input. The first launch, with no list, only counts
// each block's finds; the second then knows where each thread's belong.
__shared__ I found[THREADS];
const int thread = (int)threadIdx.x;
const I first = ((I)block * THREADS + thread) * run, end = first + run < length ? first + run : length;
I own = 0;
for (I i = first; i < end; i++) own += in[i] != 0;
found[thread] = own;
__syncthreads();
I at = 0;
for (int before = 0; before < thread; before++) at += found[before];
if (!list) {
  if (thread == THREADS - 1) totals[block] = at + own;
  return;
}
for (u32 before = 0; before < block; before++) at += (I)totals[before];
for (I i = first; i < end; i++) {
  if (in[i] != 0) list[at++] = i;
}
if (first < length && end == length && at < length) list[at] = -1;
