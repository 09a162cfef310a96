package vec

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	// REP MOVSB is slow to start, so shorter copies do without it.
	stringMoveBytes = 2 << 10
	// It is reported to be far slower on Zen 3 and 4 unless both sides are aligned
	// alike, and when the destination is just ahead of the source within a page.
	stringMoveAlign, stringMoveLead, pageBytes = 32, 64, 4096
)

// Overwrite is copy for a destination that another core has read, and that does
// not overlap the source. Ordinary stores first fetch each line from that core,
// which halves their speed between two dies; a string move does not.
func Overwrite(dst, src []byte) int {
	n := min(len(dst), len(src))
	to, from := unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src))
	lead := (uintptr(to) - uintptr(from)) % pageBytes
	if n < stringMoveBytes || !cpu.X86.HasERMS || lead%stringMoveAlign != 0 || lead < stringMoveLead {
		return copy(dst, src)
	}
	stringMove(to, from, n)
	return n
}

//go:noescape
func stringMove(dst, src unsafe.Pointer, n int)
