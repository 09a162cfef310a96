// Package pages allocates large arrays so that the system can back them with
// huge pages. A step streams through far more memory than the TLB covers in
// ordinary ones, and in a virtual machine each miss is slow.
package pages

import (
	"os"
	"unsafe"
)

const hugePage = 2 << 20

// Alloc returns size zeroed bytes of the Go heap that begin on a page, and on a
// huge page if they would fill one.
func Alloc(size int) []byte {
	alignment := os.Getpagesize()
	if size >= hugePage {
		alignment = hugePage
	}
	memory := make([]byte, size+alignment)
	memory = memory[toBoundary(memory, alignment):][:size:size]
	adviseHuge(wholeHugePages(memory))
	return memory
}

// Collapse moves memory that already exists onto huge pages, where it can. The
// contents do not change.
func Collapse(memory []byte) { collapse(wholeHugePages(memory)) }

func toBoundary(memory []byte, alignment int) int {
	return -int(uintptr(unsafe.Pointer(unsafe.SliceData(memory)))) & (alignment - 1)
}

func wholeHugePages(memory []byte) []byte {
	memory = memory[min(len(memory), toBoundary(memory, hugePage)):]
	return memory[:len(memory)/hugePage*hugePage]
}
