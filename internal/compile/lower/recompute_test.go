package lower_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

const layers = 12

// decoder has dropout, grouped queries, rotary positions, and a statistic that each layer updates.
func decoder(t *testing.T, mark bool) (*irtest.Model, program.Program) {
	t.Helper()
	const rows, width = 24, 16
	m := irtest.New(prim.Float32)
	x, angles := m.Weight(rows, width), m.Data(1, 1, rows, 4)
	linear := func(x *ir.Node, outputs int) *ir.Node { return m.MatMul(x, m.Weight(x.Shape[1], outputs)) }
	heads := func(x *ir.Node, count int) *ir.Node {
		return m.Permute(m.Reshape(linear(x, 8*count), 1, rows, count, 8), 0, 2, 1, 3)
	}
	for layer := range layers {
		if mark {
			m.Origin.Block = layer + 1
		}
		running := m.Data(1, width)
		h := m.RMSNorm(m.Apply(prim.Sub, x, running), 1e-5, 1)
		m.Store(running.Port, m.Mean(h, 0))
		opts := ir.AttentionOptions{Scale: 0.1, Causal: true, Dropout: 0.1, Stream: 2 * layer}
		mixed := m.Attention(m.Rotary(heads(h, 2), angles), m.Rotary(heads(h, 1), angles), heads(h, 1), opts)
		x = m.Apply(prim.Add, x, linear(m.Reshape(m.Permute(mixed, 0, 2, 1, 3), rows, width), width))
		h = m.LayerNorm(x, 1e-5, 1)
		x = m.Apply(prim.Add, x, m.Dropout(linear(m.Mul(m.SiLU(linear(h, 3*width)), linear(h, 3*width)), width), 0.1, 2*layer+1))
	}
	m.Origin.Block = 0
	m.Train(x)
	return m, compiled(t, m)
}

func memory(p program.Program) int {
	_, size := arena.Place(p)
	return size
}

func products(p program.Program) int { return strings.Count(p.String(), "= matmul") }

func TestMarkedBlocksAreRecomputedWithTheSameBits(t *testing.T) {
	plain, base := decoder(t, false)
	m, p := decoder(t, true)
	p, err := lower.Recompute(p, 0)
	if err != nil {
		t.Fatal(err)
	}
	if err := irtest.Compare(m.Run(t, p), plain.Run(t, base), 0); err != nil {
		t.Error(err)
	}
	if 2*memory(p) > memory(base) || 3*products(p) > 4*products(base) {
		t.Errorf("%d bytes and %d products, against %d and %d", memory(p), products(p), memory(base), products(base))
	}
	forward := func(p program.Program) int {
		return slices.IndexFunc(p, func(in *program.Instr) bool { return in.Phase != program.Forward })
	}
	if forward(p) != forward(base) {
		t.Error("the forward pass changed")
	}
}

func TestATighterLimitRecomputesMore(t *testing.T) {
	m, base := decoder(t, false)
	want, before := m.Run(t, base), products(base)
	for _, percent := range []int{100, 85, 60, 35} {
		limit := memory(base) * percent / 100
		p, err := lower.Recompute(base, limit)
		if err != nil {
			t.Fatal(err)
		}
		if memory(p) > limit || (products(p) > before) != (percent < 100) || 3*products(p) > 4*products(base) {
			t.Errorf("at %d%%: %d bytes of %d, and %d products after %d", percent, memory(p), limit, products(p), before)
		}
		before = products(p)
		if err := irtest.Compare(m.Run(t, p), want, 0); err != nil {
			t.Errorf("at %d%%: %v", percent, err)
		}
	}
	if _, err := lower.Recompute(base, 1000); err == nil || !strings.Contains(err.Error(), "the limit is 1000") {
		t.Errorf("got %v", err)
	}
}
