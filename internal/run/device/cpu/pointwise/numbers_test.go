package pointwise

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func TestNonZeroEndsItsListIfThereIsRoom(t *testing.T) {
	for values, want := range map[[3]float64][]int64{{0, math.NaN(), -2}: {1, 2, -1}, {1, 2, 3}: {0, 1, 2}, {}: {-1, 0, 0}} {
		m := memory{}
		in, out := m.tensor(prim.Float32, func(i int) float64 { return values[i] }, 3), program.Contiguous(m.add(prim.Int64, 3), 0, 3)
		instr := &program.Instr{Op: program.NonZero, In: []program.Operand{in}, Out: []program.Operand{out}}
		m.compile(t, instr, newPools(t)[0], isa.Active()).Launch(new(program.Step))
		if got := prim.As[int64](m[out.Buffer]); !slices.Equal(got, want) {
			t.Errorf("%v: got %v, want %v", values, got, want)
		}
	}
}
