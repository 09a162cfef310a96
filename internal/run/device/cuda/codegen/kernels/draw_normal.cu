const u64 bits = random_bits(key, (u64)point);
const double radius = sqrt(-2 * log(((double)(u32)(bits >> 32) + 1) / 4294967296.0));
out[point] = (T)(radius * cos(6.283185307179586 * (double)(u32)bits / 4294967296.0));
