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

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
)

// CuBLAS opens the matrix library, once.
var CuBLAS = sync.OnceValues(func() (Library, error) {
	path, err := wanted{
		title: "cuBLAS", files: versioned("libcublas"), companions: versioned("libcublasLt"), slots: C.cublas_slots(),
		advice: "install the CUDA toolkit, conda's libcublas or pip's nvidia-cublas, or add its folder to LD_LIBRARY_PATH",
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

// NewBLAS prepares cuBLAS for the current GPU, at full precision: its default
// mode never rounds to TF32.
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
	opA, opB, m, n, k := operation(g.A), operation(g.B), C.int(g.M), C.int(g.N), C.int(g.K)
	leadA, leadB, leadC := C.int(g.A.Lead), C.int(g.B.Lead), C.int(g.C.Lead)
	strideA, strideB, strideC := C.longlong(g.A.Stride), C.longlong(g.B.Stride), C.longlong(g.C.Stride)
	if g.DType == prim.Float32 {
		return blasError(C.cublasSgemmStridedBatched(blas.handle, opA, opB, m, n, k, &singles[1],
			C.uintptr_t(a), leadA, strideA, C.uintptr_t(b), leadB, strideB, &singles[beta], C.uintptr_t(c), leadC, strideC, C.int(g.Batch)))
	}
	return blasError(C.cublasDgemmStridedBatched(blas.handle, opA, opB, m, n, k, &doubles[1],
		C.uintptr_t(a), leadA, strideA, C.uintptr_t(b), leadB, strideB, &doubles[beta], C.uintptr_t(c), leadC, strideC, C.int(g.Batch)))
}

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
