package layer

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Builder is what an op builds its IR with.
type Builder struct {
	*ir.Builder
	Host
	// Training is false where dropout is off.
	Training bool
	// Past is set while a generator's step is built.
	Past Past

	streams int
}

// Host is the part of a Builder that depends on who will run the program.
type Host interface {
	// Table returns a constant tensor. One name stands for one value, which is built once.
	Table(name string, build func() *tensor.Dense) *ir.Node
	// CheckedIndices returns the indices, and sees to it that a run fails if one is out of range.
	CheckedIndices(name string, indices *ir.Node, r Range) *ir.Node
}

// Past stands for the tokens that came before those in the graph.
type Past interface {
	// Positions returns the places of the graph's tokens in the sequence, as integers.
	Positions(b *Builder, length int) *ir.Node
	// Extend appends x, [batch, heads, length, size], to a cache of its own. It returns
	// the whole cache, and as a scalar the number of positions that were in it before.
	Extend(b *Builder, x *ir.Node) (whole, before *ir.Node)
}

// Stream returns the number of a random stream that nothing else draws from.
func (b *Builder) Stream() int {
	b.streams++
	return b.streams
}

// Draw returns numbers that are drawn anew on every run.
func (b *Builder) Draw(distribution prim.Distribution, dtype prim.DType, shape []int) *ir.Node {
	return b.Add(ir.Node{Op: ir.Random, DType: dtype, Shape: shape, Attrs: ir.Attrs{Distribution: distribution, Index: b.Stream()}})
}

// Positions returns the integers [rows, length] that count each row's tokens.
func (b *Builder) Positions(rows, length int) *ir.Node {
	if b.Past != nil && rows == 1 {
		return b.Reshape(b.Past.Positions(b, length), 1, length)
	}
	return b.Table(fmt.Sprintf("positions of %d×%d tokens", rows, length), func() *tensor.Dense {
		positions := make([]int, rows*length)
		for i := range positions {
			positions[i] = i % length
		}
		return tensor.New(tensor.WithShape(rows, length), tensor.WithBacking(positions))
	})
}

// Range admits the indices from 0 to Limit-1, and Ignored too if Ignores is set.
type Range struct {
	Limit, Ignored int
	Ignores        bool
}

// Check fails unless the range admits every Int64 in memory.
func (r Range) Check(name string, memory []byte) error {
	for position, index := range prim.As[int64](memory) {
		if (index < 0 || index >= int64(r.Limit)) && (!r.Ignores || index != int64(r.Ignored)) {
			return fmt.Errorf("%q has the index %d at position %d, out of the range 0 to %d", name, index, position, r.Limit-1)
		}
	}
	return nil
}

// Guard returns the indices after a check on the host, in the middle of the run.
func (r Range) Guard(b *ir.Builder, name string, indices *ir.Node) *ir.Node {
	check := func(in, out [][]byte) error {
		copy(out[0], in[0])
		return r.Check(name, in[0])
	}
	return b.Op(ir.Host, indices.Shape, ir.Attrs{Host: &ir.HostOp{Run: check, Flows: []bool{false}}}, indices)
}
