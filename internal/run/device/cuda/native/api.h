// The parts of NVRTC, cuBLAS and NCCL that Lockstep uses, so that building
// needs none of their headers. testing/gpu/headers holds every line of this
// file against the real ones. Handles and device addresses are uintptr_t.
#include <stddef.h>
#include <stdint.h>

#define CONSTANTS(X) \
  X(NVRTC_SUCCESS, 0) \
  X(CUBLAS_STATUS_SUCCESS, 0) X(CUBLAS_OP_N, 0) X(CUBLAS_OP_T, 1) X(CUBLAS_DEFAULT_MATH, 0) \
  X(CUBLAS_GEMM_DEFAULT, -1) X(CUBLAS_COMPUTE_32F, 68) X(CUBLAS_COMPUTE_64F, 70) X(CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
  X(CUDA_R_32F, 0) X(CUDA_R_64F, 1) X(CUDA_R_16BF, 14) \
  X(MAJOR_VERSION, 0) X(MINOR_VERSION, 1) \
  X(ncclSuccess, 0) X(ncclInvalidUsage, 5) X(ncclInProgress, 7) \
  X(ncclSum, 0) X(ncclMax, 2) X(ncclMin, 3) X(ncclAvg, 4) \
  X(ncclUint8, 1) X(ncclInt32, 2) X(ncclInt64, 4) X(ncclFloat16, 6) X(ncclFloat32, 7) X(ncclFloat64, 8) X(ncclBfloat16, 9)
#define ENUMERATOR(name, value) name = value,
enum { CONSTANTS(ENUMERATOR) };

typedef struct { char internal[128]; } ncclUniqueId;

// ncclConfig_t as of NCCL 2.17. Later releases go by its size and version, and
// give the fields that they added their defaults.
typedef struct {
  size_t size;
  unsigned int magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
} ncclConfig_t;
#define CONFIG_MAGIC 0xcafebeef
#define CONFIG_VERSION 21700
#define CONFIG_UNSET (-2147483647 - 1)

#define NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) \
  X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)
int nvrtcGetNumSupportedArchs(int *count);
int nvrtcGetSupportedArchs(int *archs);
int nvrtcVersion(int *major, int *minor);
const char *nvrtcGetErrorString(int result);
int nvrtcCreateProgram(uintptr_t *program, const char *source, const char *name, int headers, const char *const *texts, const char *const *names);
int nvrtcDestroyProgram(uintptr_t *program);
int nvrtcCompileProgram(uintptr_t program, int count, const char *const *options);
int nvrtcGetProgramLogSize(uintptr_t program, size_t *size);
int nvrtcGetProgramLog(uintptr_t program, char *log);
int nvrtcGetCUBINSize(uintptr_t program, size_t *size);
int nvrtcGetCUBIN(uintptr_t program, char *cubin);

#define CUBLAS_FUNCTIONS(X) \
  X(cublasGetProperty) X(cublasGetStatusString) X(cublasCreate_v2) X(cublasDestroy_v2) X(cublasSetStream_v2) \
  X(cublasSetMathMode) X(cublasGemmStridedBatchedEx)
int cublasGetProperty(int property, int *value);
const char *cublasGetStatusString(int status);
int cublasCreate_v2(uintptr_t *handle);
int cublasDestroy_v2(uintptr_t handle);
int cublasSetStream_v2(uintptr_t handle, uintptr_t stream);
int cublasSetMathMode(uintptr_t handle, int mode);
int cublasGemmStridedBatchedEx(uintptr_t handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                               uintptr_t a, int type_a, int lead_a, long long stride_a,
                               uintptr_t b, int type_b, int lead_b, long long stride_b, const void *beta,
                               uintptr_t c, int type_c, int lead_c, long long stride_c, int batch, int compute, int algorithm);

#define NCCL_FUNCTIONS(X) \
  X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRankConfig) \
  X(ncclCommGetAsyncError) X(ncclCommFinalize) X(ncclCommDestroy) X(ncclCommAbort) \
  X(ncclAllReduce) X(ncclBroadcast) X(ncclAllGather) X(ncclReduceScatter)
int ncclGetVersion(int *version);
const char *ncclGetErrorString(int result);
const char *ncclGetLastError(uintptr_t comm);
int ncclGetUniqueId(ncclUniqueId *id);
int ncclCommInitRankConfig(uintptr_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config);
int ncclCommGetAsyncError(uintptr_t comm, int *result);
int ncclCommFinalize(uintptr_t comm);
int ncclCommDestroy(uintptr_t comm);
int ncclCommAbort(uintptr_t comm);
int ncclAllReduce(uintptr_t from, uintptr_t to, size_t count, int type, int op, uintptr_t comm, uintptr_t stream);
int ncclBroadcast(uintptr_t from, uintptr_t to, size_t count, int type, int root, uintptr_t comm, uintptr_t stream);
int ncclAllGather(uintptr_t from, uintptr_t to, size_t part, int type, uintptr_t comm, uintptr_t stream);
int ncclReduceScatter(uintptr_t from, uintptr_t to, size_t part, int type, int op, uintptr_t comm, uintptr_t stream);
