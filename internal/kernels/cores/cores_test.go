package cores

import (
	"runtime"
	"testing"
)

func TestKernelsNeverTakeReservedProcessors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	Reserve(2)
	Admit(3)
	Admit(2)
	if all := runtime.GOMAXPROCS(0); all != 5 || ForKernels() != 3 {
		t.Errorf("GOMAXPROCS is %d, with %d for kernels; want 5 and 3", all, ForKernels())
	}
	if Reserve(-2); runtime.GOMAXPROCS(0) != 3 {
		t.Errorf("GOMAXPROCS is %d once nothing is reserved, want 3", runtime.GOMAXPROCS(0))
	}
}
