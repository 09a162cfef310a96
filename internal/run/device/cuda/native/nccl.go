//go:build gpu && linux && cgo

package native

/*
#include <stdlib.h>
#include "api.h"
#include "forward.h"

// Memory that NCCL may write after a non-blocking call has returned.
typedef struct {
  uintptr_t handle;
  int state;
  ncclConfig_t config;
} communicator;
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/prim"
)

// oldestNCCL is 2.26.2. Earlier ones follow a stale pointer when a thread makes
// a non-blocking communicator after a collective on another.
const oldestNCCL = 22602

// NCCL opens the collectives library, once.
var NCCL = sync.OnceValues(func() (Library, error) {
	const advice = "install NCCL 2.26.2 or later (libnccl2, conda's nccl or pip's nvidia-nccl-cu13), or add its folder to LD_LIBRARY_PATH"
	path, err := wanted{title: "NCCL", files: []string{"libnccl.so.2"}, advice: advice, slots: C.nccl_slots()}.open(toolkitFolders())
	if err != nil {
		return Library{}, err
	}
	var version C.int
	if err := ncclError(C.ncclGetVersion(&version)); err != nil {
		return Library{}, err
	}
	library := Library{Path: path, Major: int(version / 10000), Minor: int(version / 100 % 100)}
	if version < oldestNCCL {
		return Library{}, fmt.Errorf("NCCL %s is too old: %s", library, advice)
	}
	return library, nil
})

// ErrInProgress means that NCCL goes on with a call in the background. Until
// State returns something else, only State and Abort may be called.
var ErrInProgress = errors.New("NCCL is still at work")

// UniqueID names a communicator to the ranks that join it.
type UniqueID [C.sizeof_ncclUniqueId]byte

// NewUniqueID starts to listen for the ranks of a new communicator.
func NewUniqueID() (UniqueID, error) {
	var id UniqueID
	err := ncclError(C.ncclGetUniqueId((*C.ncclUniqueId)(unsafe.Pointer(&id))))
	return id, err
}

// Communicator is a non-blocking NCCL communicator, for one caller at a time.
// Destroy or Abort is the last call.
type Communicator struct{ c *C.communicator }

// Join starts to make a communicator on the current GPU; State tells when it
// is ready.
func Join(id UniqueID, rank, ranks int) (Communicator, error) {
	c := (*C.communicator)(C.malloc(C.sizeof_communicator))
	*c = C.communicator{config: C.ncclConfig_t{
		size: C.sizeof_ncclConfig_t, magic: C.CONFIG_MAGIC, version: C.CONFIG_VERSION,
		blocking: 0, cgaClusterSize: C.CONFIG_UNSET, minCTAs: C.CONFIG_UNSET, maxCTAs: C.CONFIG_UNSET,
	}}
	err := ncclError(C.ncclCommInitRankConfig(&c.handle, C.int(ranks), *(*C.ncclUniqueId)(unsafe.Pointer(&id)), C.int(rank), &c.config))
	if err != nil && !errors.Is(err, ErrInProgress) {
		return Communicator{}, errors.Join(err, Communicator{c}.Abort())
	}
	return Communicator{c}, nil
}

// State returns nil, ErrInProgress or the failure of work in the background.
func (c Communicator) State() error {
	if err := ncclError(C.ncclCommGetAsyncError(c.c.handle, &c.c.state)); err != nil {
		return err
	}
	return ncclError(c.c.state)
}

// Reduction is how NCCL combines elements.
type Reduction C.int

// Mean multiplies each element by 1/n, rounded to its type, before it sums.
const (
	Sum  Reduction = C.ncclSum
	Mean Reduction = C.ncclAvg
	Max  Reduction = C.ncclMax
	Min  Reduction = C.ncclMin
)

var ncclTypes = [...]C.int{
	prim.Float32: C.ncclFloat32, prim.Float64: C.ncclFloat64, prim.Float16: C.ncclFloat16, prim.BFloat16: C.ncclBfloat16,
	prim.Int64: C.ncclInt64, prim.Int32: C.ncclInt32, prim.Byte: C.ncclUint8,
}

// Vector is device memory that a collective works on.
type Vector struct {
	Addr  uintptr
	Len   int
	DType prim.DType
}

// AllReduce queues a reduction of v in place.
func (c Communicator) AllReduce(v Vector, op Reduction, stream cu.Stream) error {
	return ncclError(C.ncclAllReduce(C.uintptr_t(v.Addr), C.uintptr_t(v.Addr), C.size_t(v.Len), ncclTypes[v.DType], C.int(op), c.c.handle, handleOf(stream)))
}

// Broadcast queues a copy of root's v to all ranks.
func (c Communicator) Broadcast(v Vector, root int, stream cu.Stream) error {
	return ncclError(C.ncclBroadcast(C.uintptr_t(v.Addr), C.uintptr_t(v.Addr), C.size_t(v.Len), ncclTypes[v.DType], C.int(root), c.c.handle, handleOf(stream)))
}

// AllGather queues the filling of the vector at whole with every rank's part.
func (c Communicator) AllGather(whole uintptr, part Vector, stream cu.Stream) error {
	return ncclError(C.ncclAllGather(C.uintptr_t(part.Addr), C.uintptr_t(whole), C.size_t(part.Len), ncclTypes[part.DType], c.c.handle, handleOf(stream)))
}

// ReduceScatter queues a reduction of the vector at whole, of which this rank
// gets its part.
func (c Communicator) ReduceScatter(whole uintptr, part Vector, op Reduction, stream cu.Stream) error {
	return ncclError(C.ncclReduceScatter(C.uintptr_t(whole), C.uintptr_t(part.Addr), C.size_t(part.Len), ncclTypes[part.DType], C.int(op), c.c.handle, handleOf(stream)))
}

// Finalize starts to flush what peers have yet to receive.
func (c Communicator) Finalize() error { return ncclError(C.ncclCommFinalize(c.c.handle)) }

// Destroy frees a communicator that has been finalized.
func (c Communicator) Destroy() error { return c.free(C.ncclCommDestroy(c.c.handle)) }

// Abort ends the communicator's kernels, wherever they are, and frees it.
func (c Communicator) Abort() error { return c.free(C.ncclCommAbort(c.c.handle)) }

func (c Communicator) free(result C.int) error {
	C.free(unsafe.Pointer(c.c))
	if result == C.ncclInProgress {
		return nil
	}
	return ncclError(result)
}

func ncclError(result C.int) error {
	switch result {
	case C.ncclSuccess:
		return nil
	case C.ncclInProgress:
		return ErrInProgress
	}
	message := "NCCL: " + C.GoString(C.ncclGetErrorString(result))
	if detail := strings.TrimSpace(C.GoString(C.ncclGetLastError(0))); detail != "" {
		message += ": " + detail
	}
	if result == C.ncclInvalidUsage {
		message += "; each rank needs a GPU of its own, so check CUDA_VISIBLE_DEVICES"
	}
	return errors.New(message)
}
