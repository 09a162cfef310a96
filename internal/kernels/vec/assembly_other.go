//go:build !amd64

package vec

import "unsafe"

func (*Set) useAssembly() {}

func (*Set) sumInOrder(_, _ unsafe.Pointer, _, _, _ int, _ float64) {
	panic("vec: no assembly on this architecture")
}
