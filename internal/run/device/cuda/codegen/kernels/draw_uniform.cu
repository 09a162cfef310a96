out[point] = (T)(u32)(random_bits(key, (u64)point) >> 40) / (T)16777216;
