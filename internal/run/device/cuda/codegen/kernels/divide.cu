assign(data[point], widen(data[point]) / (T)by);
