const int thread = (int)threadIdx.x, step = 1 << lane_bits;
const int lane = thread >> lane_shift & (step - 1);
const int slot = (thread & ((1 << lane_shift) - 1)) | (thread >> (lane_shift + lane_bits) << lane_shift);
I tile = (I)block;
I split = PEEL(tile, splits);
// Threads beyond the last row take no values, but must meet every barrier.
const bool live = tile * (THREADS >> lane_bits) + slot < rows;
const I row = live ? tile * (THREADS >> lane_bits) + slot : 0;
const I end = !live ? 0 : split == splits - 1 ? length : (split + 1) * chunk;
