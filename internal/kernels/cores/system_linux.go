package cores

import "golang.org/x/sys/unix"

// Yield offers the core to any other thread that is waiting for it.
func Yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func inode(path string) uint64 {
	var status unix.Stat_t
	if unix.Stat(path, &status) != nil {
		return 0
	}
	return status.Ino
}
