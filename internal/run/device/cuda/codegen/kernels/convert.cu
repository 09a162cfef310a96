assign(out[point], widen(in[point]));
