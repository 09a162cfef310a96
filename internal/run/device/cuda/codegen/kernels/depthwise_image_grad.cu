I n = point;
const I c = PEEL(n, channels), x = PEEL(n, image_x), y = PEEL(n, image_y);
T sum = 0;
for (I ky = 0; ky < size_y; ky++) {
  const I oy = READER(y, ky, y);
  if (oy < 0) continue;
  for (I kx = 0; kx < size_x; kx++) {
    const I ox = READER(x, kx, x);
    if (ox >= 0) sum += grad[((n * result_y + oy) * result_x + ox) * channels + c] * filter[(c * size_y + ky) * size_x + kx];
  }
}
out[point] = sum;
