package pages

import "golang.org/x/sys/unix"

// Both are only advice, which a kernel may refuse.

func adviseHuge(memory []byte) {
	if len(memory) > 0 {
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	}
}

func collapse(memory []byte) {
	// Only a range that has a page in it is collapsed, and a refusal ends the call.
	for at := 0; at < len(memory); at += hugePage {
		_ = unix.Madvise(memory[at:at+1], unix.MADV_POPULATE_READ)
		_ = unix.Madvise(memory[at:at+hugePage], unix.MADV_COLLAPSE)
	}
}
