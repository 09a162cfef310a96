package vec

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// TestNothingIsReadPastTheEnd puts operands just before a page that faults.
func TestNothingIsReadPastTheEnd(t *testing.T) { everywhere(t, testEnd[float32], testEnd[float64]) }

func testEnd[T Float](t *testing.T, level isa.Level) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(memory) }()
	if err := unix.Mprotect(memory[page:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	kernels := For[T](level)
	for _, n := range lengths {
		last := prim.As[T](memory[page-n*sizeOf[T]() : page])
		for op := range opCount {
			for _, form := range forms(op) {
				tiles := [3]Tile{tileOf(last, 0), tileOf(last, 0), tileOf(last, 0)}
				for i := range tiles {
					if form>>i&1 == 1 {
						tiles[i] = tileOf(last[n-1:], 0)
					}
				}
				kernels.set.Kernel(op, form)(tileOf(last, 0), tiles[0], tiles[1], tiles[2], 1, n)
			}
		}
		for _, rule := range rules {
			kernels.Update(&rule, 1, last, last, last, last, true)
		}
		kernels.SumInOrder(last, [][]T{last, last}, 1)
		kernels.SoftmaxGrad(last, last, 1)
		clear(last)
		if kernels.Softmax(last, last, 1); !near(last[n-1], 1/float64(n), epsilon[T]()) {
			t.Errorf("the last of %d equal entries has probability %v", n, last[n-1])
		}
	}
}
