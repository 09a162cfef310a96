out[point] = (T)in[point];
