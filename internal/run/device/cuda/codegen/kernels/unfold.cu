// One element of patches [n, oy, ox, ky, kx, c].
I n = point;
const I c = PEEL(n, channels), kx = PEEL(n, size_x), ky = PEEL(n, size_y);
const I ox = PEEL(n, result_x), oy = PEEL(n, result_y);
const I y = oy * stride_y - pad_y + ky * dilation_y, x = ox * stride_x - pad_x + kx * dilation_x;
const bool inside = y >= 0 && y < image_y && x >= 0 && x < image_x;
patches[point] = inside ? image[((n * image_y + y) * image_x + x) * channels + c] : 0;
