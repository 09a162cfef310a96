package pointwise

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Memory is addressed from a base: an operand's current tile, or one of these.
const (
	scratchBase = program.MaxOperands + iota
	constantBase
	aheadBase // the next tile of the first prefetched operand
	baseCount = aheadBase + maxPrefetched
)

const maxPrefetched = 6

// place is where a step finds the rows of one operand.
type place struct {
	rowStep int
	offset  int32
	base    uint8
}

// nowhere stands for an operand that a kernel ignores.
var nowhere = place{base: scratchBase}

// value is a term's place on the current tile. A step is 0 along an axis on
// which the term does not vary.
type value struct {
	place
	colStep  int
	reusable bool // a register that others may have after the term's last use
}

func (v value) varies() (varies variation) {
	if v.rowStep != 0 {
		varies |= byRow
	}
	if v.colStep != 0 {
		varies |= byCol
	}
	return varies
}

func (c *compiler) operand(index int) value {
	return value{
		place:   place{rowStep: c.space.rows().strides[index], base: uint8(index)},
		colStep: c.space.cols().strides[index],
	}
}

func (c *compiler) constant(x float64) value {
	k := c.kernel
	offset := len(k.constants) * 8
	k.constants = append(k.constants, 0)
	c.dtype.Set(prim.Bytes(k.constants)[offset:], 0, x)
	return value{place: place{offset: int32(offset), base: constantBase}}
}

// register finds scratch memory for a term. One that does not change on every
// tile is not computed on every tile, and so keeps its register to itself.
func (c *compiler) register(varies variation, depth int) value {
	if depth < c.innermost() {
		return c.freshRegister(varies)
	}
	var v value
	if free := c.free[varies]; len(free) > 0 {
		v, _ = c.layOut(varies, free[len(free)-1])
		c.free[varies] = free[:len(free)-1]
	} else {
		v = c.freshRegister(varies)
	}
	v.reusable = true
	return v
}

func (c *compiler) freshRegister(varies variation) value {
	v, bytes := c.layOut(varies, int32(c.kernel.scratchBytes))
	c.kernel.scratchBytes += prim.RoundUp(bytes, lineBytes)
	return v
}

func (c *compiler) layOut(varies variation, offset int32) (v value, bytes int) {
	v.place, bytes = place{offset: offset, base: scratchBase}, c.space.size
	if varies&byCol != 0 {
		v.colStep = bytes
		bytes *= c.kernel.cols.tile
	}
	if varies&byRow != 0 {
		v.rowStep = bytes
		bytes *= c.kernel.rows.tile
	}
	return v, bytes
}

// release ends one use of a node.
func (c *compiler) release(n *node) {
	n.uses--
	if n.uses == 0 && n.reusable {
		c.free[n.varies] = append(c.free[n.varies], n.offset)
	}
}
