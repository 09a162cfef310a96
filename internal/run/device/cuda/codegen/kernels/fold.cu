// One element of the image: the sum of the patch elements that read it.
I n = point;
const I c = PEEL(n, channels), x = PEEL(n, image_x), y = PEEL(n, image_y);
T sum = 0;
for (I ky = 0; ky < size_y; ky++) {
  const I oy = READER(y, ky, y);
  if (oy < 0) continue;
  for (I kx = 0; kx < size_x; kx++) {
    const I ox = READER(x, kx, x);
    if (ox >= 0) sum += patches[((((n * result_y + oy) * result_x + ox) * size_y + ky) * size_x + kx) * channels + c];
  }
}
image[point] = sum;
