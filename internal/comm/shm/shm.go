// Package shm lets ranks on one Linux host share memory: rings that carry a
// link's streams, and buffers that peers work on directly.
//
// The memory has no name. It is passed as a descriptor over an authenticated
// socket, takes no room in /dev/shm, and goes when its last user does.
package shm

// Buffer is Go heap memory that other processes can map until it is released.
// Slices of it stay valid for as long as they are reachable.
type Buffer struct{ memory []byte }

// Bytes returns the buffer, rounded up to whole pages.
func (b *Buffer) Bytes() []byte { return b.memory }
