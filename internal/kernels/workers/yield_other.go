//go:build !linux

package workers

import "runtime"

// yield offers the core to any goroutine that is waiting for it.
func yield() { runtime.Gosched() }
