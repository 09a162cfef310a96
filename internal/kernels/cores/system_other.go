//go:build !linux

package cores

import "runtime"

// Yield offers the core to any goroutine that is waiting for it.
func Yield() { runtime.Gosched() }

func inode(string) uint64 { return 0 }
