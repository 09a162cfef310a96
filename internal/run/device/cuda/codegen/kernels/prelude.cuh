// What every kernel may use. The other files here are function bodies, whose
// parameters the Go code declares.
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
#define HELPER __device__ __forceinline__

// PEEL divides index by size in place, and returns the remainder.
#define PEEL(index, size) peel(index, size, size##_magic)
HELPER int peel(int& index, int size, u64 magic) {
  const int whole = index;
  index = (int)((__umulhi((u32)whole, (u32)magic) + (u32)whole) >> (u32)(magic >> 32));
  return whole - index * size;
}
HELPER i64 peel(i64& index, i64 size, u64) {
  const i64 whole = index;
  index = whole / size;
  return whole - index * size;
}

// arrives_last tells a whole block whether it is the last of those that count
// on arrivals. That one sees what the others wrote, if it loads past its own
// cache, and leaves the counter at zero.
HELPER bool arrives_last(u32* arrivals, u32 blocks) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicInc(arrivals, blocks - 1) == blocks - 1;
  __syncthreads();
  __threadfence();
  return last;
}

// find_item returns this block's row of a batch's table. A row starts with the
// number of its first block.
HELPER const u64* find_item(const u64* table, int items, int width) {
  int low = 0;
  for (int high = items; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (table[middle * width] <= blockIdx.x) low = middle;
    else high = middle;
  }
  return table + low * width;
}
template <class A> HELPER A argument(u64 bits) { return (A)bits; }
template <> HELPER float argument<float>(u64 bits) { return __uint_as_float((u32)bits); }
template <> HELPER double argument<double>(u64 bits) { return __longlong_as_double((i64)bits); }

// READER gives the output position along an axis whose window reads the input
// position at through the tap, or -1 if there is none.
#define READER(at, tap, axis) \
  reader<I>(at + pad_##axis - tap * dilation_##axis, stride_##axis, stride_##axis##_magic, result_##axis)
template <class I> HELPER I reader(I start, I stride, u64 stride_magic, I positions) {
  if (start < 0 || PEEL(start, stride) != 0 || start >= positions) return -1;
  return start;
}

template <class T> HELPER T lowest() { return (T)__uint_as_float(0xff800000u); }
HELPER bool negative(float x) { return __float_as_uint(x) >> 31; }
HELPER bool negative(double x) { return __double_as_longlong(x) < 0; }

// One function for each prim.Fn.
#define UNARY(name, value) template <class T> HELPER T fn_##name(T a) { return value; }
#define BINARY(name, value) template <class T> HELPER T fn_##name(T a, T b) { return value; }
#define LIBRARY(name, function) \
  HELPER float fn_##name(float a) { return function##f(a); } \
  HELPER double fn_##name(double a) { return function(a); }
LIBRARY(abs, fabs)
LIBRARY(ceil, ceil)
LIBRARY(floor, floor)
LIBRARY(sqrt, sqrt)
LIBRARY(exp, exp)
LIBRARY(expm1, expm1)
LIBRARY(log, log)
LIBRARY(log1p, log1p)
LIBRARY(sin, sin)
LIBRARY(cos, cos)
LIBRARY(tanh, tanh)
HELPER float fn_normalcdf(float a) { return normcdff(a); }
HELPER double fn_normalcdf(double a) { return 0.5 * erfc(-a / 1.4142135623730951); }
HELPER float fn_pow(float a, float b) { return powf(a, b); }
HELPER double fn_pow(double a, double b) { return pow(a, b); }
BINARY(add, a + b)
BINARY(sub, a - b)
BINARY(mul, a * b)
BINARY(div, a / b)
BINARY(max, a > b ? a : b > a ? b : a != b ? a + b : negative(a) ? b : a)
BINARY(min, a < b ? a : b < a ? b : a != b ? a + b : negative(a) ? a : b)
BINARY(less, (T)(a < b))
BINARY(lesseq, (T)(a <= b))
BINARY(equal, (T)(a == b))
BINARY(notequal, (T)(a != b))
BINARY(relugrad, negative(a) ? (T)0 : b)
UNARY(neg, -a)
UNARY(sign, (T)((a > 0) - (a < 0)))
UNARY(sigmoid, 1 / (1 + fn_exp(-a)))
template <class T> HELPER T gelu_gate(T a, T cubes) { return a * ((T)GELU_LINEAR + cubes * (T)GELU_CUBIC * a * a); }
UNARY(gelu, a * fn_sigmoid(gelu_gate(a, (T)1)))
template <class T> HELPER T fn_geluslope(T a) {
	a = fn_min(fn_max(a, (T)-GELU_FLAT), (T)GELU_FLAT);
	const T u = gelu_gate(a, (T)1);
	return fn_sigmoid(u) * (1 + fn_sigmoid(-u) * gelu_gate(a, (T)3));
}
UNARY(softplus, fn_max(a, (T)0) + fn_log1p(fn_exp(-fn_abs(a))))
UNARY(relu, a < 0 ? (T)__uint_as_float(0x80000000u) : fn_abs(a))

// prim.Bits.
HELPER u64 random_bits(u64 key, u64 i) {
  u64 z = key + (i + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}
template <class T> HELPER T uniform(u64 key, u64 i) { return (T)(u32)(random_bits(key, i) >> 40) / (T)16777216; }

// The half types, without cuda_fp16.h, which an installed NVRTC may lack.
struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };
HELPER u32 shift_to_even(u32 bits, int shift) { return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift; }
HELPER float widen(float x) { return x; }
HELPER float widen(double x) { return (float)x; }
HELPER float widen(BFloat x) { return __uint_as_float((u32)x.bits << 16); }
HELPER float widen(Half x) {
  const u32 sign = (x.bits & 0x8000u) << 16, rest = x.bits & 0x7fffu;
  if (rest >= 0x7c00u) return __uint_as_float(sign | 0x7f800000u | rest << 13);
  if (rest < 0x400u) return __uint_as_float(sign | __float_as_uint((float)rest / 16777216.0f));
  return __uint_as_float(sign | ((rest << 13) + (112u << 23)));
}
HELPER void assign(float& to, float x) { to = x; }
HELPER void assign(double& to, float x) { to = x; }
HELPER void assign(BFloat& to, float x) {
  const u32 bits = __float_as_uint(x);
  to.bits = (unsigned short)(x != x ? bits >> 16 | 0x40u : shift_to_even(bits, 16));
}
HELPER void assign(Half& to, float x) {
  const u32 bits = __float_as_uint(x), rest = bits & 0x7fffffffu;
  u32 half;
  if (x != x) half = 0x7e00u;
  else if (rest >= 143u << 23) half = 0x7c00u;
  else if (rest >= 113u << 23) half = shift_to_even(rest - (112u << 23), 13);
  // Floats from 0.5 up are as far apart as subnormal halves, so the sum rounds.
  else half = __float_as_uint(__uint_as_float(rest) + 0.5f) - __float_as_uint(0.5f);
  to.bits = (unsigned short)((bits >> 16 & 0x8000u) | half);
}

// EACH_TAP loops over the positions (ty, tx) inside the image that the pooling
// window at (oy, ox) covers, row by row.
#define EACH_ALONG(t, o, axis) \
  for (I t##_start = o * stride_##axis - pad_##axis, t = t##_start < 0 ? 0 : t##_start; \
       t < t##_start + size_##axis && t < image_##axis; t++)
#define EACH_TAP(oy, ox) EACH_ALONG(ty, oy, y) EACH_ALONG(tx, ox, x)
// EACH_WINDOW loops over the pooling windows (oy, ox) that cover (y, x).
#define EACH_COVERING(o, at, axis) \
  for (I o = first_window<I>(at + pad_##axis - size_##axis, stride_##axis, stride_##axis##_magic); \
       o * stride_##axis <= at + pad_##axis && o < result_##axis; o++)
#define EACH_WINDOW(y, x) EACH_COVERING(oy, y, y) EACH_COVERING(ox, x, x)
template <class I> HELPER I first_window(I too_early, I stride, u64 stride_magic) {
  if (too_early < 0) return 0;
  PEEL(too_early, stride);
  return too_early + 1;
}
