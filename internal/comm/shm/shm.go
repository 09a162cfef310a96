// Package shm lets ranks on one Linux host share memory: rings that carry a
// link's streams, and buffers that peers work on directly.
//
// The memory has no name. It is passed as a descriptor over an authenticated
// socket, takes no room in /dev/shm, and goes when its last user does.
package shm

import (
	"os"
	"unsafe"
)

// PageAligned returns size zeroed bytes of the Go heap that begin on a page.
func PageAligned(size int) []byte {
	page := os.Getpagesize()
	memory := make([]byte, size+page)
	skip := -int(uintptr(unsafe.Pointer(&memory[0]))) & (page - 1)
	return memory[skip : skip+size : skip+size]
}

// Buffer is Go heap memory that other processes can map until it is released.
// Slices of it stay valid for as long as they are reachable.
type Buffer struct{ memory []byte }

// Bytes returns the buffer, rounded up to whole pages.
func (b *Buffer) Bytes() []byte { return b.memory }
