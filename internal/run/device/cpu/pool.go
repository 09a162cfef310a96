package cpu

import (
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/run/device"
)

// PoolOf returns a CPU device's threads, for work between its runs, or nil for another device.
func PoolOf(d device.Device) *workers.Pool {
	if own, isCPU := d.(*cpu); isCPU {
		return own.pool
	}
	return nil
}
