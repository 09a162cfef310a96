package lower

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func input(b *ir.Builder, shape ...int) *ir.Node {
	return b.Input(ir.NewPort("in", prim.Float32, shape...))
}

// accumulate sends a value to a gradient, where it is written with no copy.
func accumulate(b *ir.Builder, x *ir.Node) {
	port := ir.NewPort("weight", x.DType, x.Shape...)
	port.Gradient = &program.Buffer{Name: "gradient", Len: x.Count(), Class: program.State}
	b.Op(ir.Accumulate, x.Shape, ir.Attrs{Port: port}, x)
}

func TestKernelCounts(t *testing.T) {
	for name, c := range map[string]struct {
		want  string
		build func(b *ir.Builder)
	}{
		"a chain, a broadcast and a sum are one kernel": {"map", func(b *ir.Builder) {
			accumulate(b, b.Reduce(ir.Sum, b.Apply(prim.Tanh, b.Mul(input(b, 4, 6), input(b, 1, 6))), 0))
		}},
		"transposes are strides": {"matmul", func(b *ir.Builder) {
			accumulate(b, b.Transpose(b.MatMul(b.Transpose(input(b, 4, 6)), b.Transpose(input(b, 5, 4)))))
		}},
		"a reshape that strides cannot say is a copy": {"map matmul", func(b *ir.Builder) {
			accumulate(b, b.MatMul(b.Reshape(b.Permute(input(b, 2, 3, 4), 1, 0, 2), 6, 4), input(b, 4, 5)))
		}},
		"products are written into their concatenation": {"matmul matmul matmul", func(b *ir.Builder) {
			x := input(b, 4, 6)
			accumulate(b, b.MatMul(b.Concat(1, b.MatMul(x, input(b, 6, 2)), b.MatMul(x, input(b, 6, 3))), input(b, 5, 2)))
		}},
		"heads stay merged through a rotation": {"map map map matmul", func(b *ir.Builder) {
			turned := b.Rotary(b.Permute(input(b, 2, 5, 3, 4), 0, 2, 1, 3), input(b, 1, 1, 5, 2))
			accumulate(b, b.MatMul(b.Reshape(b.Permute(turned, 0, 2, 1, 3), 10, 12), input(b, 12, 2)))
		}},
		"slices' gradients in any order need no clearing": {"matmul matmul matmul", func(b *ir.Builder) {
			x, cuts := input(b, 4, 6), []ir.Cut{{Axis: 1, Start: 3, Step: 1}, {Axis: 1, Step: 1}}
			both := b.Op(ir.Overlay, []int{4, 5}, ir.Attrs{Cuts: cuts}, b.MatMul(x, input(b, 6, 2)), b.MatMul(x, input(b, 6, 3)))
			accumulate(b, b.MatMul(both, input(b, 5, 2)))
		}},
		"a shared weight is cut into panels once": {"map" + strings.Repeat(" matmul", 8), func(b *ir.Builder) {
			h, w := input(b, 4, 96), input(b, 96, 96)
			for range 8 {
				h = b.MatMul(h, w)
			}
			accumulate(b, h)
		}},
		"a value and its column sums share a pass": {"map matmul", func(b *ir.Builder) {
			dz := b.Apply(prim.ReLUGrad, input(b, 4, 6), input(b, 4, 6))
			accumulate(b, b.Reduce(ir.Sum, dz, 0))
			accumulate(b, b.MatMul(input(b, 3, 4), dz))
		}},
		"a sum is finished before it is used": {"map map", func(b *ir.Builder) {
			x := input(b, 4, 6)
			accumulate(b, b.Apply(prim.Sub, x, b.Reduce(ir.Sum, x, 1)))
		}},
	} {
		b := ir.NewBuilder()
		c.build(b)
		p, err := Lower(b.Graph())
		var ops []string
		for _, in := range p {
			ops = append(ops, in.Op.String())
		}
		if err != nil || strings.Join(ops, " ") != c.want {
			t.Errorf("%s: got %v and\n%v", name, err, p)
		}
	}
}

func TestWideExpressionsKeepToTheLimits(t *testing.T) {
	b := ir.NewBuilder()
	var tree func(depth int) *ir.Node
	tree = func(depth int) *ir.Node {
		if depth == 0 {
			return b.Apply(prim.Exp, input(b, 8))
		}
		return b.Apply(prim.Add, tree(depth-1), tree(depth-1))
	}
	accumulate(b, tree(8))
	p, err := Lower(b.Graph())
	if err != nil {
		t.Fatal(err)
	}
	exponentials := 0
	for _, in := range p {
		exponentials += strings.Count(in.String(), "exp")
		if len(in.Expr.Terms) > program.MaxTerms || len(in.In)+len(in.Out) > program.MaxOperands {
			t.Errorf("%d terms and %d inputs", len(in.Expr.Terms), len(in.In))
		}
	}
	if exponentials != 256 {
		t.Errorf("%d exponentials, want 256", exponentials)
	}
}
