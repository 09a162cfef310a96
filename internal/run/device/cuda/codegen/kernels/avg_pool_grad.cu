I n = point;
const I c = PEEL(n, channels), x = PEEL(n, image_x), y = PEEL(n, image_y);
T sum = 0;
EACH_WINDOW(y, x) sum += grad[((n * result_y + oy) * result_x + ox) * channels + c];
out[point] = sum / (T)(size_y * size_x);
