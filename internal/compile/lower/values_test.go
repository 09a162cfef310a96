package lower_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

func compiled(t *testing.T, m *irtest.Model) program.Program {
	t.Helper()
	g, err := passes.Run(m.Graph(), passes.Options{FuseAttention: true})
	if err != nil {
		t.Fatal(err)
	}
	p, err := lower.Lower(g)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestPanelsGiveThePlainProducts(t *testing.T) {
	recur := func(rows, width int, shared bool) ([][]float64, bool) {
		m := irtest.New(prim.Float64)
		weight := func() *ir.Node {
			return m.Given(m.DType, func(i int) float64 { return math.Sin(float64(i*i)) / 8 }, width, width)
		}
		h, w := m.Weight(rows, width), weight()
		for range 9 {
			if !shared {
				w = weight()
			}
			h = m.Apply(prim.Tanh, m.MatMul(h, w))
		}
		m.Output(m.MatMul(m.Given(m.DType, func(i int) float64 { return float64(i % 7) }, 200, width), w))
		m.Train(h)
		p := compiled(t, m)
		return m.Run(t, p), strings.Contains(p.String(), fmt.Sprint([]int{3, width, 32}))
	}
	for _, size := range [][2]int{{5, 96}, {5, 97}, {70, 110}, {300, 100}} {
		rows, width := size[0], size[1]
		got, hasPanels := recur(rows, width, true)
		want, _ := recur(rows, width, false)
		if err := irtest.Compare(got, want, 1e-12); err != nil || hasPanels != (rows < 300) {
			t.Errorf("width %d: %v; panels: %t", width, err, hasPanels)
		}
	}
}

func TestAWriteIsSeenByItsUsers(t *testing.T) {
	m := irtest.New(prim.Float32)
	count := func(i int) float64 { return float64(i) }
	cache := m.Given(m.DType, count, 2, 3).Port
	m.Output(m.Apply(prim.Neg, m.Write(cache, m.With(prim.Add, m.Given(m.DType, count, 2, 1), 10), ir.Cut{Axis: 1, Start: 1, Step: 1})))
	if got := m.Run(t, compiled(t, m))[0]; !slices.Equal(got, []float64{0, -10, -2, -3, -11, -5}) {
		t.Errorf("got %v", got)
	}
}

func TestCrossEntropyOfExtremeLogitsAndTargets(t *testing.T) {
	m := irtest.New(prim.Float32)
	logits := m.Given(m.DType, func(i int) float64 { return []float64{1e6, math.Inf(-1), 1e6}[i%3] }, 4, 3)
	losses, counted := m.CrossEntropy(logits, m.Ints(2, -100, 1, 3), -100, 0)
	m.Output(losses)
	m.Output(counted)
	got := m.Run(t, compiled(t, m))
	if math.Abs(got[0][0]-math.Ln2) > 1e-6 || got[0][1] != 0 || !math.IsInf(got[0][2], 1) || !math.IsNaN(got[0][3]) ||
		!slices.Equal(got[1], []float64{1, 0, 1, 1}) {
		t.Errorf("got %v", got)
	}
}

func TestTheNormalDistributionInFloat32(t *testing.T) {
	const points = 4001
	at := func(i int) float64 { return float64(float32(math.Sinh(float64(i-points/2) / 200))) }
	m := irtest.New(prim.Float32)
	m.Output(m.Apply(prim.NormalCDF, m.Given(m.DType, at, points)))
	for i, got := range m.Run(t, compiled(t, m))[0] {
		// The error must shrink as x grows, since GELU multiplies the two.
		if want := prim.NormalCDF.Eval(at(i), 0); !(math.Abs(got-want)*max(1, -at(i)) < 3e-7) {
			t.Fatalf("at %g: got %g, want %g", at(i), got, want)
		}
	}
}
