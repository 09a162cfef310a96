//go:build !amd64

package vec

// Overwrite is copy for a destination that another core has read.
func Overwrite(dst, src []byte) int { return copy(dst, src) }
