I a = point;
const I b = PEEL(a, width), i = PEEL(a, picks);
picked[point] = table[(a * rows + (I)indices[i]) * width + b];
