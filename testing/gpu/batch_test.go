//go:build gpu

package gpu

import (
	"bytes"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

func TestABatchGivesTheBitsOfItsInstructions(t *testing.T) {
	step := &program.Step{Accumulate: true, Rule: prim.Rule{LearningRate: 0.1, Momentum: 0.9}}
	inBothTypes(t, func(b *bench) {
		var instrs []*program.Instr
		for i, n := range []int{2, 255, 257, 70_001, 1000, 9000} {
			sum := program.NewMap()
			total := b.dense(1).Expand([]int{n}).With([]program.Mode{program.Overwrite, program.AddIfAccumulating}[i%2])
			instrs = append(instrs, sum.Yield(total, sum.Apply(prim.Mul, sum.Load(b.dense(n)), sum.Const(float64(i))), program.ReduceSum),
				&program.Instr{Op: program.Update, In: operands(b.dense(n), b.dense()), Out: operands(b.dense(n), b.dense(n))})
		}
		args := make([][]*device.Arg, len(instrs))
		for i, in := range instrs {
			for range in.Operands() {
				args[i] = append(args[i], &device.Arg{})
			}
		}
		kernel, err := b.gpu.(device.Accelerator).CompileBatch(instrs, args)
		must(b, err)
		for range 2 { // the second time, every operand has moved
			for i, in := range instrs {
				for j, o := range slices.Concat(in.In, in.Out) {
					*args[i][j] = device.Arg{Block: upload(b, b.gpu, b.contents[o.Buffer]), Offset: o.Offset * b.dtype.Size()}
				}
			}
			if onStandIn() {
				before := count(launches)
				kernel.Launch(step)
				if n := count(launches) - before; n != 3 {
					b.Errorf("%d launches, and not one for the updates and one for each mode of sum", n)
				}
			} else {
				kernel.Launch(step)
			}
			for i, in := range instrs {
				want := b.run(b.gpu, in, step)
				for j, o := range slices.Concat(in.In, in.Out) {
					if !bytes.Equal(download[byte](b, b.gpu, args[i][j].Block), want[o.Buffer]) {
						b.Fatalf("operand %d of %v differs in a batch", j, in)
					}
				}
			}
		}
	})
}
