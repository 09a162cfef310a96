//go:build !(gpu && linux && cgo)

package cuda

import (
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
)

// Open says how to build a program that can use GPUs.
func Open(int, int, device.Precision) (device.Device, error) { return nil, nccl.ErrNotBuilt }

// Probe says the same in a line for a report.
func Probe() []string { return []string{"CUDA: " + nccl.ErrNotBuilt.Error()} }
