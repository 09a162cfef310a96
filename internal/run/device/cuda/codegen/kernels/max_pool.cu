I n = point;
const I c = PEEL(n, channels), ox = PEEL(n, result_x), oy = PEEL(n, result_y);
T best = lowest<T>();
EACH_TAP(oy, ox) best = fn_max(best, image[((n * image_y + ty) * image_x + tx) * channels + c]);
out[point] = best;
