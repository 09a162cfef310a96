package importer

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// sparsemax projects onto the simplex, on the host since it sorts. Gorgonia's
// own is right only along the rows of a matrix.
func sparsemax(im *importer, op operation) (*ir.Node, error) {
	x, axis := op.args[0], op.Int("axis")
	if axis < 0 {
		axis += len(x.Shape)
	}
	if err := checkAxes(x, axis); err != nil {
		return nil, err
	}
	dtype, around := x.DType, ir.Around(x.Shape, axis)
	sorted := make([]float64, around[1])
	run := func(in, out [][]byte) error {
		for line := range around[0] * around[2] {
			at := func(i int) int { return (line/around[2]*around[1]+i)*around[2] + line%around[2] }
			for i := range sorted {
				sorted[i] = dtype.Get(in[0], at(i))
			}
			threshold := simplexThreshold(sorted)
			for i := range sorted {
				dtype.Set(out[0], at(i), max(0, dtype.Get(in[0], at(i))-threshold))
			}
		}
		return nil
	}
	grad := func(b *ir.Builder, y, dy *ir.Node, _ []bool) ([]*ir.Node, error) {
		support := b.With(prim.NotEqual, y, 0)
		mean := b.Apply(prim.Div, b.Reduce(ir.Sum, b.Mul(support, dy), axis), b.Reduce(ir.Sum, support, axis))
		return []*ir.Node{b.Mul(support, b.Apply(prim.Sub, dy, mean))}, nil
	}
	return im.Op(ir.Host, x.Shape, ir.Attrs{Host: &ir.HostOp{Run: run, Flows: []bool{true}, Grad: grad}}, x), nil
}

// simplexThreshold sorts x and returns the t for which max(x-t, 0) sums to 1.
func simplexThreshold(x []float64) float64 {
	slices.Sort(x)
	sum, threshold := 0.0, x[len(x)-1]-1
	for i, value := range slices.Backward(x) {
		sum += value
		if value <= threshold && i < len(x)-1 {
			break
		}
		threshold = (sum - 1) / float64(len(x)-i)
	}
	return threshold
}
