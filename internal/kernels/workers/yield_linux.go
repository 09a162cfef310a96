package workers

import "golang.org/x/sys/unix"

// yield offers the core to any other thread that is waiting for it.
func yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
