// Package cuda runs programs on an NVIDIA GPU: matrix products by cuBLAS,
// collectives by NCCL, and everything else as CUDA C that NVRTC compiles. It
// needs Linux, cgo and the build tag gpu; in other builds Open says so.
package cuda
