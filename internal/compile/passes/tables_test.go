package passes

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

func TestSmallTablesAreMultipliedBeforeTheLookup(t *testing.T) {
	const rows, width = 10, 150
	for name, c := range map[string]struct {
		lookups    int
		lazy       bool
		usedAgain  bool
		wantLonger int // products that still run over all lookups
	}{
		"many lookups":    {lookups: 47},
		"few lookups":     {lookups: 19, wantLonger: 3},
		"lazy optimizer":  {lookups: 47, lazy: true, wantLonger: 1},
		"rows used again": {lookups: 47, usedAgain: true, wantLonger: 1},
	} {
		m, random, ids := irtest.New(prim.Float64), rand.New(rand.NewPCG(1, 1)), make([]int, c.lookups)
		for i := range ids {
			ids[i] = random.IntN(rows - 1)
		}
		x := m.Embedding(m.Weight(rows, width), m.Ints(ids...))
		y := m.Apply(prim.ReLU, m.Apply(prim.Add, m.MatMul(x, m.Weight(width, 7)), m.Weight(1, 7)))
		if c.usedAgain {
			y = m.Apply(prim.Add, y, m.Reduce(ir.Sum, x, 1))
		}
		m.Train(y)
		g := m.Graph()
		rewritten, err := Run(g, Options{LazyRows: c.lazy})
		p, longer := lowered(t, rewritten, err), 0
		for _, in := range p {
			if in.Op == program.MatMul && slices.Contains(in.In[0].Shape, c.lookups) {
				longer++
			}
		}
		if longer != c.wantLonger {
			t.Errorf("%s: %d products run over all lookups, want %d\n%v", name, longer, c.wantLonger, p)
		}
		if err := irtest.Compare(m.Run(t, p), m.Run(t, literal(t, g)), 1e-12); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
