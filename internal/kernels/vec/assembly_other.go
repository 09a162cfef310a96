//go:build !amd64 && !arm64

package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
)

const transposeBytes = 16

var assembly [isa.Count][floatTypes]installers

func (*Set) sumInOrder(_, _ unsafe.Pointer, _, _, _ int, _ float64) {
	panic("vec: no assembly on this architecture")
}
