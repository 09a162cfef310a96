package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// LowRank is PowerSGD's state for one gradient, taken as a matrix.
type LowRank struct {
	Param *Param
	// Residual is what this rank has yet to send. Basis, which all ranks share,
	// is the last right factor; the machine starts it from a random draw.
	Residual, Basis *ir.Port
}

func (l *Layout) addLowRanks() {
	for _, p := range l.Params {
		if l.LowRank == 0 || p.Ignored || p.ByRows() || len(p.Port.Shape) < 2 {
			continue
		}
		rows := p.Port.Shape[0]
		columns := p.Len() / rows
		if 2*(rows+columns)*l.LowRank < rows*columns {
			l.LowRanks = append(l.LowRanks, &LowRank{
				Param:    p,
				Residual: &ir.Port{Buffer: l.state("residual of "+p.Name, p.Len()), Shape: []int{rows, columns}},
				Basis:    &ir.Port{Buffer: l.state("basis of "+p.Name, columns*l.LowRank), Shape: []int{l.LowRank, columns}},
			})
		}
	}
}

// factorise replaces each bucket's all-reduce with PowerSGD's two. The first starts
// where the old one did, and the rest waits for the end of the backward pass.
func (d *draft) factorise() {
	var rest []node
	d.rewrite(func(n node) []node {
		switch {
		case !d.isSent(n):
			return []node{n}
		case n.Op == program.Wait:
			return nil
		}
		instrs, err := d.reduceLowRank(n.bucket)
		if err != nil {
			d.err = err
			return nil
		}
		nodes := n.tag().on(instrs...)
		firstWait := slices.IndexFunc(nodes, func(n node) bool { return n.Op == program.Wait })
		rest = append(rest, nodes[firstWait:]...)
		return nodes[:firstWait]
	})
	d.insertBefore(rest, averaging, measuring, clipping, updating)
}

// reduceLowRank averages a bucket in two all-reduces. For each matrix M, the
// gradient plus the residual, the first averages P = M×Q and carries the small
// gradients too; the second averages Q = Mᵀ×P. The gradient becomes P×Qᵀ.
// Factors are held transposed. A step that fails leaves the state as it was.
func (d *draft) reduceLowRank(bucket *Bucket) (program.Program, error) {
	b := ir.NewBuilder()
	b.Origin.Label = bucket.Name
	type matrix struct {
		*LowRank
		gradient *ir.Port
		m        *ir.Node
	}
	matrices := make([]matrix, len(bucket.Params))
	lefts := make([]*ir.Node, len(bucket.Params))
	for i, p := range bucket.Params {
		x := &matrices[i]
		x.gradient = &ir.Port{Buffer: d.Gradients, Offset: p.Offset, Shape: p.Port.Shape}
		lefts[i] = b.Input(x.gradient)
		if at := slices.IndexFunc(d.LowRanks, func(r *LowRank) bool { return r.Param == p }); at >= 0 {
			x.LowRank = d.LowRanks[at]
			x.m = b.Apply(prim.Add, b.Reshape(lefts[i], x.Residual.Shape...), b.Input(x.Residual))
			// A zero gradient leaves a zero basis, which would stay so.
			basis := b.Input(x.Basis)
			lefts[i] = b.MatMul(orthonormalRows(b, b.Apply(prim.Add, basis, b.With(prim.Equal, basis, 0))), b.Transpose(x.m))
		}
	}
	lefts = averageAll(b, lefts, bucket.Scope)
	var rights []*ir.Node
	for i, x := range matrices {
		if x.LowRank != nil {
			lefts[i] = orthonormalRows(b, lefts[i])
			rights = append(rights, b.MatMul(lefts[i], x.m))
		}
	}
	rights = averageAll(b, rights, bucket.Scope)
	for i, x := range matrices {
		mean := lefts[i]
		if x.LowRank != nil {
			mean = b.MatMul(b.Transpose(lefts[i]), rights[0])
			d.storeIfSound(b, x.Residual, b.Apply(prim.Sub, x.m, mean))
			d.storeIfSound(b, x.Basis, rights[0])
			rights = rights[1:]
		}
		b.Store(x.gradient, mean)
	}
	instrs, err := lower.Lower(b.Graph())
	if err != nil {
		return nil, err
	}
	sent := map[*program.Buffer]bool{}
	for _, in := range slices.Backward(instrs) {
		if in.Op == program.Start {
			d.carries[in.Collective], sent[in.Out[0].Buffer] = bucket, true
		}
		// What each rank makes of the averaged factors must have the same bits on all.
		in.Reproducible = d.UnlikeCPUs && (in.Op == program.Map || in.Op == program.MatMul && !sent[in.Out[0].Buffer])
	}
	return instrs, nil
}

// storeIfSound stores a value unless the verdict is NaN. ReLUGrad is the one
// function that chooses without arithmetic, which would pass a NaN on.
func (d *draft) storeIfSound(b *ir.Builder, port *ir.Port, value *ir.Node) {
	verdict := b.Input(&ir.Port{Buffer: d.Verdict, Offset: VerdictScale})
	sign := b.Broadcast(b.With(prim.Sub, b.With(prim.Equal, verdict, 1), 0.5), port.Shape)
	b.Store(port, b.Apply(prim.Add, b.Apply(prim.ReLUGrad, sign, value), b.Apply(prim.ReLUGrad, b.Apply(prim.Neg, sign), b.Input(port))))
}

// averageAll averages several values with one collective.
func averageAll(b *ir.Builder, values []*ir.Node, scope program.Scope) []*ir.Node {
	if len(values) == 0 {
		return nil
	}
	parts := make([]*ir.Node, len(values))
	for i, value := range values {
		parts[i] = b.Reshape(value, value.Count())
	}
	all, at := b.AllReduce(b.Concat(0, parts...), ir.Exchange{Scope: scope, Mean: true}), 0
	means := make([]*ir.Node, len(values))
	for i, value := range values {
		means[i] = b.Reshape(b.Range(all, 0, at, value.Count()), value.Shape...)
		at += value.Count()
	}
	return means
}

// orthonormalRows is Gram–Schmidt. Each row is projected twice, since once
// leaves a row that was nearly in the span of the others far from orthogonal.
func orthonormalRows(b *ir.Builder, x *ir.Node) *ir.Node {
	const tiny = 1e-30 // keeps a row of zeros from becoming NaN
	var done *ir.Node
	for i := range x.Shape[0] {
		row := b.Range(x, 0, i, 1)
		for pass := 0; pass == 0 || pass == 1 && done != nil; pass++ {
			if done != nil {
				row = b.Apply(prim.Sub, row, b.MatMul(b.MatMul(row, b.Transpose(done)), done))
			}
			row = b.Apply(prim.Div, row, b.Apply(prim.Sqrt, b.With(prim.Add, b.Reduce(ir.Sum, b.Mul(row, row), 1), tiny)))
		}
		if done != nil {
			row = b.Concat(0, done, row)
		}
		done = row
	}
	return done
}
