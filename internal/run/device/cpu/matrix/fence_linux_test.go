package matrix

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/prim"
)

// fenced returns memory that ends at a page which faults, so that a read past
// an operand fails even if its value is never used.
func fenced(tb testing.TB, size int) []byte {
	end := prim.RoundUp(size, os.Getpagesize())
	memory, err := unix.Mmap(-1, 0, end+os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[end:], unix.PROT_NONE); err != nil {
		tb.Fatal(err)
	}
	return memory[end-size : end : end]
}
