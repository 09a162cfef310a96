out[point] = (T)point;
