// Package shm lets ranks on one Linux host share memory: rings that carry a
// link's streams, and buffers that peers work on directly.
//
// The memory has no name. It is passed as a descriptor over an authenticated
// socket, takes no room in /dev/shm, and goes when its last user does.
package shm

// Buffer is Go heap memory that other processes can map until it is released.
// Slices of it stay valid for as long as they are reachable.
//
// It is made by mapping shared pages over a heap object, with MAP_FIXED. Memory
// outside the heap would not do: users keep tensors that point into it, only the
// collector knows when the last has gone, and so it could never be unmapped.
// Copying to and from it would add two passes over every gradient to a step.
//
// The runtime does not notice. The object holds no pointers, so the collector
// never reads it, and it never moves. The pages lie wholly inside it. The runtime
// advises and reuses only free pages, and these are private again before the
// object can be freed. That matters: a shared page that the runtime has handed
// back to the system is not zero afterwards, as it would assume.
type Buffer struct{ memory []byte }

// Bytes returns the buffer, rounded up to whole pages.
func (b *Buffer) Bytes() []byte { return b.memory }
