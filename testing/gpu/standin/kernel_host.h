// Enough of CUDA C for g++ to compile the product's kernels unchanged. It
// includes no system header, which would treble the time each takes.
#include "kernel_interface.h"

extern "C" __attribute__((visibility("default"))) standin_kernel standin_entry;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() standin_entry.barrier()
struct standin_index { unsigned x; };
#define blockIdx (standin_index{standin_entry.block})
#define threadIdx (standin_index{standin_entry.thread})

static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __threadfence()
#define __ldcg(address) (*(address))
static inline unsigned atomicInc(unsigned *counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

#define STANDIN_MATH(name) double name(double); float name##f(float);
extern "C" {
STANDIN_MATH(fabs) STANDIN_MATH(ceil) STANDIN_MATH(floor) STANDIN_MATH(sqrt) STANDIN_MATH(exp) STANDIN_MATH(expm1)
STANDIN_MATH(log) STANDIN_MATH(log1p) STANDIN_MATH(sin) STANDIN_MATH(cos) STANDIN_MATH(tanh) STANDIN_MATH(erfc)
double pow(double, double);
float powf(float, float);
}
static inline float normcdff(float x) { return 0.5 * erfc(-x / 1.4142135623730951); }

template <class A> static inline A standin_argument(unsigned long long *slot) {
  A value;
  __builtin_memcpy(&value, slot, sizeof value);
  return value;
}
template <unsigned long... I> struct standin_slots {
  template <class... A> static void call(void (*kernel)(A...), unsigned long long *slots) { kernel(standin_argument<A>(slots + I)...); }
};
template <class... A> static inline void standin_call(void (*kernel)(A...), unsigned long long *slots) {
  standin_slots<__integer_pack(sizeof...(A))...>::call(kernel, slots);
}
template <class... A> constexpr unsigned standin_params(void (*)(A...)) { return sizeof...(A); }

#define STANDIN_EXPORT(kernel, has_barriers) \
  standin_kernel standin_entry = {#kernel, [](unsigned long long *slots) { standin_call(kernel, slots); }, standin_params(kernel), has_barriers};
