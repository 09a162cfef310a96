package cores

import "golang.org/x/sys/unix"

// Yield offers the core to any other thread that is waiting for it.
func Yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
