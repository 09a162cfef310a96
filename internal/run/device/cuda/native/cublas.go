//go:build gpu && linux && cgo

package native

/*
#include "api.h"
#include "forward.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
)

// CuBLAS opens the matrix library, once.
var CuBLAS = sync.OnceValues(func() (Library, error) {
	path, err := wanted{
		title: "cuBLAS", files: versioned("libcublas"), companions: versioned("libcublasLt"), slots: C.cublas_slots(),
		advice: toolkitAdvice("libcublas", "nvidia-cublas"),
	}.open(toolkitFolders())
	if err != nil {
		return Library{}, err
	}
	var major, minor C.int
	err = errors.Join(blasError(C.cublasGetProperty(C.MAJOR_VERSION, &major)), blasError(C.cublasGetProperty(C.MINOR_VERSION, &minor)))
	return Library{Path: path, Major: int(major), Minor: int(minor)}, err
})

// BLAS queues matrix products on one stream.
type BLAS struct{ handle C.uintptr_t }

// NewBLAS prepares cuBLAS for the current GPU. Its default mode rounds to TF32
// only the products that ask for it.
func NewBLAS(stream cu.Stream) (*BLAS, error) {
	blas := new(BLAS)
	if err := blasError(C.cublasCreate_v2(&blas.handle)); err != nil {
		return nil, err
	}
	err := errors.Join(blasError(C.cublasSetStream_v2(blas.handle, handleOf(stream))), blasError(C.cublasSetMathMode(blas.handle, C.CUBLAS_DEFAULT_MATH)))
	if err != nil {
		return nil, errors.Join(err, blas.Close())
	}
	return blas, nil
}

// cuBLAS takes its factors by address.
var (
	singles = [2]C.float{0, 1}
	doubles = [2]C.double{0, 1}
)

// Multiply queues a product of the matrices at the addresses. Unless it adds,
// it does not read c.
func (blas *BLAS) Multiply(g *codegen.Gemm, a, b, c uintptr, adds bool) error {
	beta := 0
	if adds {
		beta = 1
	}
	one, kept, compute := unsafe.Pointer(&singles[1]), unsafe.Pointer(&singles[beta]), C.int(C.CUBLAS_COMPUTE_32F)
	switch {
	case g.DType == prim.Float64:
		one, kept, compute = unsafe.Pointer(&doubles[1]), unsafe.Pointer(&doubles[beta]), C.CUBLAS_COMPUTE_64F
	case g.TF32:
		compute = C.CUBLAS_COMPUTE_32F_FAST_TF32
	}
	return blasError(C.cublasGemmStridedBatchedEx(blas.handle, operation(g.A), operation(g.B), C.int(g.M), C.int(g.N), C.int(g.K), one,
		C.uintptr_t(a), blasTypes[g.Operands], C.int(g.A.Lead), C.longlong(g.A.Stride),
		C.uintptr_t(b), blasTypes[g.Operands], C.int(g.B.Lead), C.longlong(g.B.Stride), kept,
		C.uintptr_t(c), blasTypes[g.DType], C.int(g.C.Lead), C.longlong(g.C.Stride), C.int(g.Batch), compute, C.CUBLAS_GEMM_DEFAULT))
}

var blasTypes = [...]C.int{prim.Float32: C.CUDA_R_32F, prim.Float64: C.CUDA_R_64F, prim.BFloat16: C.CUDA_R_16BF}

func operation(m codegen.Matrix) C.int {
	if m.Transposed {
		return C.CUBLAS_OP_T
	}
	return C.CUBLAS_OP_N
}

// Close frees the handle.
func (blas *BLAS) Close() error { return blasError(C.cublasDestroy_v2(blas.handle)) }

func blasError(status C.int) error {
	if status == C.CUBLAS_STATUS_SUCCESS {
		return nil
	}
	return fmt.Errorf("cuBLAS: %s", C.GoString(C.cublasGetStatusString(status)))
}
