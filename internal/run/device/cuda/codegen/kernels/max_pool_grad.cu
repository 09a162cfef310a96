// One element of the image collects from the windows that it won.
I n = point;
const I c = PEEL(n, channels), x = PEEL(n, image_x), y = PEEL(n, image_y);
T sum = 0;
EACH_WINDOW(y, x) {
  I winner = -1;
  T best = 0;
  EACH_TAP(oy, ox) {
    const I at = ((n * image_y + ty) * image_x + tx) * channels + c;
    const T value = image[at];
    if (winner < 0 || value > best || (value != value && best == best)) {
      winner = at;
      best = value;
    }
  }
  if (winner == point) sum += grad[((n * result_y + oy) * result_x + ox) * channels + c];
}
out[point] = sum;
