// Compiles only if the product's declarations of NVRTC, cuBLAS and NCCL agree
// with NVIDIA's headers.
#include <cublas_v2.h>
#include <nccl.h>
#include <nvrtc.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ours {
#include "../../../internal/run/device/cuda/native/api.h"
}

// Whether a value of our type travels as one of theirs does.
template <class Ours, class Theirs> constexpr bool alike() {
  if constexpr (std::is_pointer_v<Theirs> && std::is_pointer_v<Ours>) {
    using Pointee = std::remove_cv_t<std::remove_pointer_t<Theirs>>;
    // The configuration is versioned, and is compared field by field below.
    if constexpr (std::is_same_v<Pointee, ncclConfig_t>) return std::is_same_v<Ours, ours::ncclConfig_t *>;
    else if constexpr (std::is_void_v<Pointee>) return std::is_same_v<Ours, Theirs>;
    else return alike<std::remove_cv_t<std::remove_pointer_t<Ours>>, Pointee>();
  } else if constexpr (std::is_pointer_v<Theirs>) {
    return std::is_same_v<Ours, uintptr_t>;
  } else if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else if constexpr (std::is_class_v<Theirs>) {
    return std::is_class_v<Ours> && sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs);
  } else {
    return std::is_same_v<Ours, Theirs>;
  }
}

template <class R, class... A, class S, class... B> constexpr bool same_signature(R (*)(A...), S (*)(B...)) {
  if constexpr (sizeof...(A) != sizeof...(B)) return false;
  else return alike<R, S>() && (alike<A, B>() && ...);
}
static_assert(!same_signature(ours::cublasSetMathMode, cublasSetStream_v2));
static_assert(!same_signature(ours::ncclAllGather, ncclAllReduce));

// For C++ the header overloads this function; the library has the one with a compute type.
namespace theirs {
constexpr cublasStatus_t (*cublasGemmStridedBatchedEx)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *, const void *, cudaDataType, int, long long, const void *,
    cudaDataType, int, long long, const void *, void *, cudaDataType, int, long long, int, cublasComputeType_t, cublasGemmAlgo_t) =
    ::cublasGemmStridedBatchedEx;

#define FUNCTION(name) static_assert(same_signature(ours::name, name), #name);
NVRTC_FUNCTIONS(FUNCTION)
CUBLAS_FUNCTIONS(FUNCTION)
NCCL_FUNCTIONS(FUNCTION)
}  // namespace theirs

#define CONSTANT(name, value) static_assert(int(ours::name) == int(::name), #name);
CONSTANTS(CONSTANT)

#define FIELD(name) \
  static_assert(offsetof(ours::ncclConfig_t, name) == offsetof(ncclConfig_t, name) && \
                std::is_same_v<decltype(ours::ncclConfig_t::name), decltype(ncclConfig_t::name)>, #name);
FIELD(size) FIELD(magic) FIELD(version) FIELD(blocking) FIELD(cgaClusterSize) FIELD(minCTAs) FIELD(maxCTAs) FIELD(netName)
static_assert(sizeof(ours::ncclConfig_t) == offsetof(ncclConfig_t, splitShare));
constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
static_assert(CONFIG_MAGIC == kDefaults.magic && CONFIG_UNSET == kDefaults.minCTAs && CONFIG_VERSION == NCCL_VERSION(2, 17, 0));
