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
	skip := -int(uintptr(unsafe.Pointer(&memory[0]))) & (alignment - 1)
	memory = memory[skip:][:size:size]
	if size >= hugePage {
		adviseHuge(memory[:size/hugePage*hugePage])
	}
	return memory
}
