out[point] = uniform<T>(key, (u64)point);
