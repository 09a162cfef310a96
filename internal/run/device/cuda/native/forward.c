//go:build gpu && linux

// Defines each NVIDIA function that the program calls as a jump through a
// pointer, which is filled in when its library is opened. So the program links
// no NVIDIA library and starts without one. The definitions are hidden: cuBLAS
// and NCCL still find the real driver.
#include <cuda.h>

#include "api.h"
#include "driver_functions.h"
#include "forward.h"

#if defined(__x86_64__)
#define JUMP(target) "jmp *" target "(%rip)"
#elif defined(__aarch64__)
#define JUMP(target) "adrp x16, " target "\n ldr x16, [x16, :lo12:" target "]\n br x16"
#else
#error "CUDA support needs amd64 or arm64"
#endif

#define FORWARD_TO(name, first) \
  __attribute__((visibility("hidden"), used)) void *target_##name = (void *)first; \
  __asm__(".pushsection .text\n .balign 16\n .globl " #name "\n .hidden " #name "\n .type " #name ", %function\n" \
          #name ": " JUMP("target_" #name) "\n .popsection");
#define SLOT_OF(name) {#name, &target_##name},
// These two pass the name on, so that cuda.h's macros apply to it.
#define FORWARD(name) FORWARD_TO(name, missing)
#define SLOT(name) SLOT_OF(name)

static CUresult missing(void) { return CUDA_ERROR_NOT_FOUND; }

// cu's init ends the process if cuInit fails, so until the driver is opened
// cuInit succeeds. Opening the driver calls the real one.
static CUresult postponed(void) { return CUDA_SUCCESS; }

FORWARD_TO(cuInit, postponed)
FORWARD(cuEventElapsedTime)
DRIVER_FUNCTIONS(FORWARD)
UNCALLED_FUNCTIONS(FORWARD)
NVRTC_FUNCTIONS(FORWARD)
CUBLAS_FUNCTIONS(FORWARD)
NCCL_FUNCTIONS(FORWARD)

#define TABLE(function, slots) \
  const slot *function(void) { \
    static const slot table[] = {slots{0, 0}}; \
    return table; \
  }
// CUDA 13's header means cuEventElapsedTime_v2, which drivers before 12.8 lack.
// The first version has the same signature, and every driver has it.
#define TARGET_OF(name) &target_##name
#define TARGET(name) TARGET_OF(name)
#define FIRST_VERSION(name) {#name, TARGET(name)},
TABLE(driver_slots, SLOT(cuInit) FIRST_VERSION(cuEventElapsedTime) DRIVER_FUNCTIONS(SLOT))
TABLE(nvrtc_slots, NVRTC_FUNCTIONS(SLOT))
TABLE(cublas_slots, CUBLAS_FUNCTIONS(SLOT))
TABLE(nccl_slots, NCCL_FUNCTIONS(SLOT))
