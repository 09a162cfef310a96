I n = point;
const I c = PEEL(n, channels), ox = PEEL(n, result_x), oy = PEEL(n, result_y);
T sum = 0;
EACH_TAP(oy, ox) sum += image[((n * image_y + ty) * image_x + tx) * channels + c];
out[point] = sum / (T)(size_y * size_x);
