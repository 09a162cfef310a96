// One element of out [chunk, ky, kx, c]: a tap's sum over a run of output positions.
I chunk = point;
const I c = PEEL(chunk, channels), kx = PEEL(chunk, size_x), ky = PEEL(chunk, size_y);
T sum = 0;
for (I position = chunk * run; position < (chunk + 1) * run && position < positions; position++) {
  I n = position;
  const I ox = PEEL(n, result_x), oy = PEEL(n, result_y);
  const I y = oy * stride_y - pad_y + ky * dilation_y, x = ox * stride_x - pad_x + kx * dilation_x;
  if (y >= 0 && y < image_y && x >= 0 && x < image_x) sum += image[((n * image_y + y) * image_x + x) * channels + c] * grad[position * channels + c];
}
out[point] = sum;
