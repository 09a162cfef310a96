package ir

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
)

func TestBuilderSharesEqualValuesAndDropsDeadOnes(t *testing.T) {
	b := NewBuilder()
	x := b.Input(NewPort("x", prim.Float32, 2, 3))
	b.Apply(prim.Exp, x)
	rows, columns := b.Reduce(Sum, x, 0), b.Reduce(Sum, x, 1)
	if b.Reduce(Sum, x, 0) != rows {
		t.Error("an equal node was built twice")
	}
	b.Store(NewPort("y", prim.Float32, 2, 3), b.Mul(rows, columns))
	g := b.Graph()
	const want = `v0 f32[2 3] = input x
v1 f32[1 3] = sum v0 axes[0]
v2 f32[2 1] = sum v0 axes[1]
v3 f32[2 3] = expand v1
v4 f32[2 3] = expand v2
v5 f32[2 3] = mul v3 v4
store v5 y
`
	if err := g.Verify(); err != nil || g.String() != want {
		t.Errorf("got %v and\n%v", err, g)
	}
}

func TestVerifyRefuses(t *testing.T) {
	for want, build := range map[string]func(b *Builder, x *Node) *Node{
		"matmul of the shapes":  func(b *Builder, x *Node) *Node { return b.MatMul(x, x) },
		"reshape of the shapes": func(b *Builder, x *Node) *Node { return b.Reshape(x, 7) },
		"slice of the shapes":   func(b *Builder, x *Node) *Node { return b.Range(x, 1, 2, 2) },
		"permute of the shapes": func(b *Builder, x *Node) *Node { return b.Permute(x, 0, 0) },
		"is f64, not f32":       func(b *Builder, x *Node) *Node { return b.Mul(x, b.Const(prim.Float64, 1, 2, 3)) },
		"number of operands":    func(b *Builder, x *Node) *Node { return b.Apply(prim.Add, x) },
		"does not come before":  func(b *Builder, x *Node) *Node { return b.Mul(x, NewBuilder().Fill(x, 1)) },
	} {
		b := NewBuilder()
		y := build(b, b.Input(NewPort("x", prim.Float32, 2, 3)))
		b.Store(NewPort("y", y.DType, y.Shape...), y)
		if err := b.Graph().Verify(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
