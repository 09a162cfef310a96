// Package cores shares the processor between kernels and communication. Assembly
// is not preempted, so each thread of either kind needs a place in GOMAXPROCS.
package cores

import (
	"runtime"
	"sync"
)

var reserved struct {
	sync.Mutex
	procs int
}

// Reserve adds processors to GOMAXPROCS that are not for kernels. A negative n gives them back.
func Reserve(n int) {
	reserved.Lock()
	defer reserved.Unlock()
	reserved.procs += n
	runtime.GOMAXPROCS(max(1, runtime.GOMAXPROCS(0)+n))
}

// ForKernels returns GOMAXPROCS without what is reserved.
func ForKernels() int {
	reserved.Lock()
	defer reserved.Unlock()
	return max(1, runtime.GOMAXPROCS(0)-reserved.procs)
}

// Admit raises GOMAXPROCS, if need be, so that so many threads of kernels run beside what is reserved.
func Admit(threads int) {
	reserved.Lock()
	defer reserved.Unlock()
	if needed := threads + reserved.procs; runtime.GOMAXPROCS(0) < needed {
		runtime.GOMAXPROCS(needed)
	}
}
