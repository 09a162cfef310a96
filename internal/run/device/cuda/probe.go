//go:build gpu && linux && cgo

package cuda

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// Probe describes the driver, the GPUs and the libraries, one to a line.
func Probe() []string {
	lines := []string{report("NVIDIA driver for CUDA", native.Driver)}
	if _, err := native.Driver(); err == nil {
		count, _ := cu.NumDevices() // a driver with none does not start
		for ordinal := range count {
			lines = append(lines, describeGPU(ordinal))
		}
	}
	return append(lines, report("NVRTC", native.NVRTC), report("cuBLAS", native.CuBLAS), report("NCCL", native.NCCL))
}

func report(title string, open func() (native.Library, error)) string {
	library, err := open()
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(title, " ", library)
}

func describeGPU(ordinal int) string {
	gpu, arch, err := native.Describe(ordinal)
	if err != nil {
		return err.Error()
	}
	name, nameErr := gpu.Name()
	memory, memoryErr := gpu.TotalMem()
	if err := errors.Join(nameErr, memoryErr); err != nil {
		return fmt.Sprintf("querying GPU %d: %v", ordinal, err)
	}
	return fmt.Sprintf("GPU %d: %s, sm_%d, %s", ordinal, name, arch, humanize.IBytes(uint64(memory)))
}
