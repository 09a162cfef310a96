I n = point;
const I c = PEEL(n, channels), ox = PEEL(n, result_x), oy = PEEL(n, result_y);
T sum = 0;
for (I ky = 0; ky < size_y; ky++) {
  const I y = oy * stride_y - pad_y + ky * dilation_y;
  if (y < 0 || y >= image_y) continue;
  for (I kx = 0; kx < size_x; kx++) {
    const I x = ox * stride_x - pad_x + kx * dilation_x;
    if (x >= 0 && x < image_x) sum += image[((n * image_y + y) * image_x + x) * channels + c] * filter[(c * size_y + ky) * size_x + kx];
  }
}
out[point] = sum;
