//go:build gpu && linux && cgo

package native

// #include <cuda.h>
// #include <stdint.h>
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"gorgonia.org/cu"
)

// NewStream returns a stream that never waits for the null stream. An urgent
// one gets multiprocessors first, which collectives need to overlap with
// kernels that would fill the GPU.
func NewStream(urgent bool) (cu.Stream, error) {
	priority, greatest, err := cu.StreamPriorityRange()
	if err != nil {
		return cu.NoStream, err
	}
	if urgent {
		priority = greatest
	}
	return cu.MakeStreamWithPriority(priority, cu.NonBlocking)
}

// Point is an event, or else the end of all that a stream has been given.
type Point struct {
	Stream cu.Stream
	Event  cu.Event
}

// Done reports whether the GPU has reached the point. It goes past cu,
// which allocates an error to say "not yet".
func (p Point) Done() (bool, error) {
	var result C.CUresult
	if p.Event != (cu.Event{}) {
		result = C.cuEventQuery(*(*C.CUevent)(unsafe.Pointer(&p.Event)))
	} else {
		result = C.cuStreamQuery(C.CUstream(unsafe.Pointer(p.Stream.C())))
	}
	if result == C.CUDA_SUCCESS || result == C.CUDA_ERROR_NOT_READY {
		return result == C.CUDA_SUCCESS, nil
	}
	return false, driverError(result)
}

// Await polls until the work has finished or failure returns an error.
func (p Point) Await(failure func() error) error {
	for start := time.Now(); ; Pause(start) {
		done, err := p.Done()
		err = cmp.Or(failure(), err)
		if done || err != nil {
			return err
		}
	}
}

func driverError(result C.CUresult) error {
	var name *C.char
	if C.cuGetErrorName(result, &name) != C.CUDA_SUCCESS {
		return fmt.Errorf("CUDA error %d", result)
	}
	return errors.New(C.GoString(name))
}

// Drain waits, even after a failure, until freeing memory cannot block on the
// streams. It gives up on a stream that stays stuck.
func Drain(streams ...cu.Stream) error {
	const limit = 10 * time.Second
	start := time.Now()
	for _, stream := range streams {
		for stream != cu.NoStream && errors.Is(stream.Query(), cu.NotReady) {
			if time.Since(start) > limit {
				return fmt.Errorf("the GPU is still busy %v after closing; its memory is freed when the process ends", limit)
			}
			Pause(start)
		}
	}
	return nil
}

// AllocPinned returns page-locked host memory.
func AllocPinned(size int) ([]byte, error) {
	var memory unsafe.Pointer
	if result := C.cuMemAllocHost(&memory, C.size_t(size)); result != C.CUDA_SUCCESS {
		return nil, fmt.Errorf("allocating %d bytes of pinned host memory: %w", size, driverError(result))
	}
	return unsafe.Slice((*byte)(memory), size), nil
}

// FreePinned frees what AllocPinned returned, if anything.
func FreePinned(memory []byte) error {
	if memory == nil {
		return nil
	}
	return cu.MemFreeHost(unsafe.Pointer(&memory[0]))
}

func handleOf(stream cu.Stream) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(stream.C()))) }

// Pause passes time between two polls in a wait that began at start. Nothing
// here blocks in the driver or NCCL, where a dead peer would go unnoticed.
// Short waits spin, as the driver's own do; Go's timers are too coarse.
func Pause(start time.Time) {
	if time.Since(start) < 5*time.Millisecond {
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		return
	}
	_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil) // waking early is harmless
}

// DestroyStream frees a stream, if it was ever made.
func DestroyStream(s *cu.Stream) error {
	if *s == cu.NoStream {
		return nil
	}
	return s.Destroy()
}

// DestroyEvent frees an event, if it was ever made.
func DestroyEvent(e *cu.Event) error {
	if *e == (cu.Event{}) {
		return nil
	}
	return cu.DestroyEvent(e)
}
