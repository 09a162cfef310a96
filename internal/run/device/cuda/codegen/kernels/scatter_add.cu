// The thread owns one column of the rows that equal group modulo groups.
I a = point;
const I b = PEEL(a, width), group = PEEL(a, groups);
T* column = table + a * rows * width + b;
if (!adds) {
  for (I row = group; row < rows; row += groups) column[row * width] = 0;
}
// Indices are loaded in batches, so that the loads overlap.
for (I first = 0; first < picks; first += 16) {
  I batch[16];
#pragma unroll
  for (int u = 0; u < 16; u++) batch[u] = first + u < picks ? (I)indices[first + u] : -1;
#pragma unroll
  for (int u = 0; u < 16; u++) {
    if (batch[u] >= 0 && (batch[u] & (groups - 1)) == group) column[batch[u] * width] += picked[(a * picks + first + u) * width + b];
  }
}
