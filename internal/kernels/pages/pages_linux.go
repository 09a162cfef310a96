package pages

import "golang.org/x/sys/unix"

// adviseHuge is only advice, which a kernel may refuse.
func adviseHuge(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
