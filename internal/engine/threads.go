package engine

import (
	"cmp"
	"runtime"

	"github.com/lockstep/lockstep/internal/kernels/cores"
)

func (c *Config) threadCount(localRanks int) int {
	return cmp.Or(c.Threads, max(1, min(runtime.NumCPU(), cores.ForKernels())/localRanks))
}
