//go:build gpu && linux && cgo

package native

/*
#include <cuda.h>
#include "forward.h"
*/
import "C"

import (
	"fmt"
	"os"
	"runtime"
	"sync"

	"gorgonia.org/cu"
)

// Driver opens and starts the NVIDIA driver, once. Its version is the newest
// CUDA that it runs.
var Driver = sync.OnceValues(func() (Library, error) {
	const advice = "install NVIDIA's driver (in a container, pass the GPUs in, as with docker run --gpus all), or train on the CPU"
	path, err := wanted{
		title: "NVIDIA driver", files: []string{"libcuda.so.1"}, advice: advice, slots: C.driver_slots(),
	}.open([]string{"/usr/local/nvidia/lib64", "/usr/lib/wsl/lib"})
	if err != nil {
		return Library{}, err
	}
	switch result := C.cuInit(0); result {
	case C.CUDA_SUCCESS:
	case C.CUDA_ERROR_NO_DEVICE:
		return Library{}, fmt.Errorf("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES (now %q), or train on the CPU", os.Getenv("CUDA_VISIBLE_DEVICES"))
	case C.CUDA_ERROR_STUB_LIBRARY:
		return Library{}, fmt.Errorf("%s is the toolkit's stub, not a driver: take its folder out of LD_LIBRARY_PATH, and %s", path, advice)
	default:
		return Library{}, fmt.Errorf("the NVIDIA driver did not start (%w): check that nvidia-smi works", driverError(result))
	}
	version := cu.Version()
	driver := Library{Path: path, Major: version / 1000, Minor: version % 1000 / 10}
	if driver.Major < 12 {
		return Library{}, fmt.Errorf("the NVIDIA driver runs CUDA %s at most: upgrade it to one for CUDA 12 or later", driver)
	}
	return driver, nil
})

// GPU is a hold on one GPU's primary context, the one that cuBLAS and NCCL use.
type GPU struct {
	Ordinal int
	// Arch is the compute capability, such as 90.
	Arch    int
	device  cu.Device
	context cu.CUContext
}

// OpenGPU takes the GPU of one of the ranks on this host.
func OpenGPU(localRank, localWorldSize int) (*GPU, error) {
	if localRank < 0 || localRank >= localWorldSize {
		return nil, fmt.Errorf("local rank %d is not among %d ranks: check LOCAL_RANK", localRank, localWorldSize)
	}
	if _, err := Driver(); err != nil {
		return nil, err
	}
	count, err := cu.NumDevices()
	if err != nil {
		return nil, fmt.Errorf("counting GPUs: %w", err)
	}
	g := &GPU{Ordinal: localRank}
	if count == 1 && os.Getenv("CUDA_VISIBLE_DEVICES") != "" {
		g.Ordinal = 0 // the launcher shows each rank only its own GPU
	} else if localWorldSize > count {
		return nil, fmt.Errorf("%d ranks on this host need a GPU each, but it has %d: start at most that many, or train on the CPU", localWorldSize, count)
	}
	g.device, g.Arch, err = Describe(g.Ordinal)
	if err != nil {
		return nil, err
	}
	return g.Retain()
}

// Retain returns another hold on the GPU, to be closed on its own.
func (g *GPU) Retain() (*GPU, error) {
	context, err := g.device.RetainPrimaryCtx()
	if err != nil {
		return nil, fmt.Errorf("opening GPU %d: %w; see in nvidia-smi whether another process holds it", g.Ordinal, err)
	}
	hold := *g
	hold.context = context
	return &hold, nil
}

// Describe returns a GPU's handle and compute capability.
func Describe(ordinal int) (device cu.Device, arch int, err error) {
	var major, minor int
	device, err = cu.GetDevice(ordinal)
	if err == nil {
		major, minor, err = device.ComputeCapability()
	}
	if err != nil {
		return 0, 0, fmt.Errorf("querying GPU %d: %w", ordinal, err)
	}
	return device, 10*major + minor, nil
}

// Enter ties the goroutine to its thread and makes the GPU current there.
// Leave must follow, even after an error.
func (g *GPU) Enter() error {
	runtime.LockOSThread()
	return cu.PushCurrentCtx(g.context)
}

// Leave undoes Enter.
func (g *GPU) Leave() {
	C.cuCtxPopCurrent(nil)
	runtime.UnlockOSThread()
}

// Close lets go of the context.
func (g *GPU) Close() error { return g.device.ReleasePrimaryCtx() }
