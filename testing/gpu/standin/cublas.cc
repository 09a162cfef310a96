// cuBLAS: a column-major product, with the real library's argument checks. For
// the tensor cores it rounds operands as they do, and sums in float32.
#include <cublas_v2.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "standin.h"

using namespace standin;

struct cublasContext {
  int gpu;
  CUstream stream;
};

namespace {

float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }

struct TF32 {
  unsigned bits;
  operator float() const { return from_bits((bits + 0x1000) & ~0x1fffu); }
};

struct BFloat {
  unsigned short bits;
  operator float() const { return from_bits(unsigned(bits) << 16); }
};

template <class T> struct Matrices {
  T *start;
  bool transposed;
  long rows, columns, lead, stride;  // rows and columns after transposing

  T &at(long batch, long row, long column) const { return start[batch * stride + (transposed ? column + row * lead : row + column * lead)]; }
  bool valid(long batches) const {
    return rows > 0 && columns > 0 && lead >= (transposed ? columns : rows) &&
           on_device(start, (&at(batches - 1, rows - 1, columns - 1) - start + 1) * sizeof(T));
  }
};

template <class Operand, class T> void multiply(long batch, T alpha, Matrices<const Operand> a, Matrices<const Operand> b, T beta, Matrices<T> c) {
  constexpr long kTile = 32, kWidth = 4, kDepth = 256;
  for (long i0 = 0; i0 < c.rows; i0 += kTile) {
    for (long k0 = 0; k0 < a.columns; k0 += kDepth) {
      const long rows = std::min(kTile, c.rows - i0), depth = std::min(kDepth, a.columns - k0);
      T packed[kDepth][kTile];
      for (long k = 0; k < depth; k++)
        for (long i = 0; i < kTile; i++) packed[k][i] = i < rows ? T(a.at(batch, i0 + i, k0 + k)) : 0;
      for (long j0 = 0; j0 < c.columns; j0 += kWidth) {
        typedef T Tile __attribute__((vector_size(kTile * sizeof(T)), aligned(sizeof(T)), may_alias));
        Tile sums[kWidth] = {};
        for (long k = 0; k < depth; k++)
          for (long j = 0; j < kWidth; j++) sums[j] += *(Tile *)packed[k] * T(b.at(batch, k0 + k, std::min(j0 + j, c.columns - 1)));
        for (long j = 0; j < std::min(kWidth, c.columns - j0); j++) {
          for (long i = 0; i < rows; i++) {
            T &out = c.at(batch, i0 + i, j0 + j);
            out = alpha * sums[j][i] + (k0 ? out : beta == 0 ? 0 : beta * out);
          }
        }
      }
    }
  }
}

template <class Operand, class T>
cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void *alpha_at,
                    const void *start_a, int lead_a, long stride_a, const void *start_b, int lead_b, long stride_b, const void *beta_at,
                    void *start_c, int lead_c, long stride_c, int batches) {
  const T alpha = *(const T *)alpha_at, beta = *(const T *)beta_at;
  const Matrices<const Operand> a{(const Operand *)start_a, op_a != CUBLAS_OP_N, m, k, lead_a, stride_a};
  const Matrices<const Operand> b{(const Operand *)start_b, op_b != CUBLAS_OP_N, k, n, lead_b, stride_b};
  const Matrices<T> c{(T *)start_c, false, m, n, lead_c, stride_c};
  if (handle->gpu != current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (batches < 1 || (batches > 1 && !stride_c) || !a.valid(batches) || !b.valid(batches) || !c.valid(batches)) return CUBLAS_STATUS_INVALID_VALUE;
  const CUresult result = launch(handle->stream, [=] {
    for (long batch = 0; batch < batches; batch++) multiply(batch, alpha, a, b, beta, c);
  });
  return result ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) { return *value = type == MAJOR_VERSION ? 13 : 999, CUBLAS_STATUS_SUCCESS; }

const char *cublasGetStatusString(cublasStatus_t status) { return status == CUBLAS_STATUS_INVALID_VALUE ? "invalid value" : "failed"; }

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  if (current_gpu() < 0) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext{current_gpu()};
  count(kLiveObjects, 1);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  if (handle->gpu != current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
  drain();
  delete handle;
  count(kLiveObjects, -1);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
  return mode == CUBLAS_DEFAULT_MATH ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                                          const void *alpha, const void *a, cudaDataType type_a, int lead_a, long long stride_a, const void *b,
                                          cudaDataType type_b, int lead_b, long long stride_b, const void *beta, void *c, cudaDataType type_c,
                                          int lead_c, long long stride_c, int batches, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  const auto is = [&](cudaDataType operands, cudaDataType result, cublasComputeType_t wanted) {
    return type_a == operands && type_b == operands && type_c == result && compute == wanted && algorithm == CUBLAS_GEMM_DEFAULT;
  };
  const auto run = is(CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F)                             ? gemm<double, double>
                   : is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F)                           ? gemm<float, float>
                   : arch() >= 80 && is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32) ? gemm<TF32, float>
                   : arch() >= 80 && is(CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F)          ? gemm<BFloat, float>
                                                                                              : nullptr;
  if (!run) return CUBLAS_STATUS_NOT_SUPPORTED;
  return run(handle, op_a, op_b, m, n, k, alpha, a, lead_a, stride_a, b, lead_b, stride_b, beta, c, lead_c, stride_c, batches);
}

}  // extern "C"
