package gemm

import (
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
)

// times returns the product of a matrix, or its transpose, and a vector.
func (d dense) times(vector []float64, transposed bool, rows int) []float64 {
	product := make([]float64, rows)
	for i := range product {
		for j, x := range vector {
			if transposed {
				product[i] += d.get(j, i) * x
			} else {
				product[i] += d.get(i, j) * x
			}
		}
	}
	return product
}

// Products too large to check element by element on an emulator are compared
// through a random vector: C·r must be exactly A·(B·r).
func TestEveryKindOfPlan(t *testing.T) {
	cases := []struct {
		name                   string
		m, n, k, aRow          int
		transposeA, transposeB bool
		form                   leftForm
		packRight, tall        bool
	}{
		{name: "small", m: 20, n: 16, k: 30, aRow: 30},
		{name: "streamed", m: 3, n: 400, k: 70, aRow: 70},
		{name: "in place", m: 53, n: 401, k: 261, aRow: 261, packRight: true},
		{name: "copied", m: 53, n: 401, k: 261, aRow: 512, transposeB: true, form: copied, packRight: true},
		{name: "copied once", m: 101, n: 256, k: 31, aRow: 512, form: copied, packRight: true},
		{name: "packed", m: 53, n: 401, k: 261, aRow: 53, transposeA: true, form: packed, packRight: true},
		{name: "packed once", m: 1100, n: 51, k: 23, aRow: 1100, transposeA: true, form: packed, packRight: true},
		{name: "tall in place", m: 401, n: 601, k: 255, aRow: 255, packRight: true, tall: true},
		{name: "tall and copied", m: 401, n: 601, k: 255, aRow: 512, form: copied, packRight: true, tall: true},
		{name: "tall and packed", m: 401, n: 601, k: 255, aRow: 401, transposeA: true, form: packed, packRight: true, tall: true},
	}
	eachEngine(t, func(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand) {
		operand := func(rows, cols, stride int, transposed bool) (dense, Matrix) {
			if transposed {
				d := newDense(random, dtype, cols, stride)
				return d, d.matrix().Transposed()
			}
			d := newDense(random, dtype, rows, stride)
			return d, d.matrix()
		}
		for _, c := range cases {
			if c.tall && testing.Short() {
				continue
			}
			bRow := c.n
			if c.transposeB {
				bRow = c.k
			}
			a, left := operand(c.m, c.k, c.aRow, c.transposeA)
			b, right := operand(c.k, c.n, bRow, c.transposeB)
			result, out := operand(c.m, c.n, c.n, false)
			plan := e.Plan(c.m, c.n, c.k, left, right)
			if plan.form != c.form || plan.packRight != c.packRight || plan.tall != c.tall {
				t.Errorf("%s: the plan is %+v", c.name, plan)
			}
			scratch := prim.Bytes(make([]float64, plan.ScratchBytes()/8))
			plan.Multiply(Output{At: out.At, Row: out.Row}, left, right, Part{Rows: c.m, Cols: c.n}, scratch)

			probe := make([]float64, c.n)
			for i := range probe {
				probe[i] = float64(1 + random.IntN(1<<20))
			}
			want := a.times(b.times(probe, c.transposeB, c.k), c.transposeA, c.m)
			for row, got := range result.times(probe, false, c.m) {
				if got != want[row] {
					t.Errorf("%s: row %d is wrong", c.name, row)
					break
				}
			}
		}
	})
}
