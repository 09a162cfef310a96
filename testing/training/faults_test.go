package training

import (
	"errors"
	"math"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func withExtra(name string, shape ...int) design {
	return design{batch: 2, hidden: func(m *model, h *G.Node) *G.Node {
		return must(G.Add(h, must(G.Sum(m.param(name, shape...)))))
	}}
}

// In each case rank 1 alone deviates, and every rank must say how.
func TestDifferingRanksAreRefused(t *testing.T) {
	usual := withExtra("extra", 2, 3)
	single := usual
	single.single = true
	all := checks{}
	for name, c := range map[string]struct {
		design   design
		option   func(*job) ddp.Option
		mentions []string
	}{
		"shape":       {withExtra("extra", 2, 4), nil, []string{"extra"}},
		"transposed":  {withExtra("extra", 3, 2), nil, []string{"extra"}},
		"name":        {withExtra("other", 2, 3), nil, []string{"extra", "other"}},
		"count":       {design{batch: 2}, nil, []string{"extra"}},
		"type":        {single, nil, []string{"first.w"}},
		"buckets":     {usual, func(*job) ddp.Option { return smallBuckets }, nil},
		"overlap":     {usual, func(*job) ddp.Option { return ddp.WithoutOverlap() }, nil},
		"compression": {usual, func(*job) ddp.Option { return ddp.WithCompression(ddp.Float16) }, nil},
		"clipping":    {usual, func(*job) ddp.Option { return ddp.WithClipNorm(1) }, nil},
		"optimizer":   {usual, func(j *job) ddp.Option { return ddp.WithOptimizer(j.adam()) }, nil},
		"bad option":  {usual, func(*job) ddp.Option { return ddp.WithBucketCap(-7) }, []string{"-7"}},
	} {
		all[name] = func(j *job) {
			group, err := joinAgain(j, allreduce.Auto) // a refusal may end its group
			j.ok(err)
			defer group.Close()
			d, opts := usual, []ddp.Option{ddp.WithGroup(group)}
			if j.rank == 1 {
				if d = c.design; c.option != nil {
					opts = append(opts, c.option(j))
				}
			}
			m := d.build()
			_, err = ddp.NewMachine(m.Graph, m.Params, append(opts, ddp.WithLoss(m.Loss))...)
			if group.Close(); name == "bad option" {
				// The rank need not tell the others why, but they must learn which it was.
				j.wantError(err, map[bool]string{true: c.mentions[0], false: "rank 1"}[j.rank == 1])
				return
			}
			j.wantError(err, append(c.mentions, "rank 1")...)
		}
	}
	onRanks(t, 3, allreduce.Auto, all)
}

// Only the gradient of "extra" goes wrong, and it is in the last bucket to be sent.
func TestNonFiniteGradientStopsAllRanksBeforeTheUpdate(t *testing.T) {
	all := checks{}
	for name, v := range map[string]variant{
		"own optimizer":   {},
		"compressed":      {false, []ddp.Option{ddp.WithCompression(ddp.BFloat16)}},
		"in the plan":     {inPlan: true},
		"clipped":         {true, []ddp.Option{ddp.WithClipNorm(1)}},
		"sharded state":   {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}},
		"sharded weights": {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
	} {
		all[name] = func(j *job) {
			for _, poison := range []float64{math.NaN(), math.Inf(-1)} {
				g, poisoned := gate{identity("gate"), identity("gate's gradient")}, false
				g.backward.Element = func(x []float64) float64 { return map[bool]float64{false: x[0], true: poison}[poisoned] }
				d := design{batch: 2, single: true, hidden: func(m *model, h *G.Node) *G.Node {
					return must(G.BroadcastAdd(h, must(G.ApplyOp(g, m.param("extra", 1, 13))), nil, []byte{0}))
				}}
				o := j.adam()
				tr := j.startVariant(d.build(), o, v, smallBuckets)
				before := tr.train(0, 2)
				poisoned = j.rank == 2
				var nonFinite *ddp.NonFiniteError
				if err := tr.vm.RunAll(); !errors.As(err, &nonFinite) || nonFinite.Rank != 2 || nonFinite.Param != "extra" {
					j.Errorf("got error %v, want a NonFiniteError for extra on rank 2", err)
				}
				tr.vm.Reset()
				j.about("after the error").wantSame(tr.weights(), before)

				poisoned = false
				j.about("going on").wantSame(tr.train(2, 4), j.startVariant(d.build(), j.adam(), v, smallBuckets).train(0, 4))
			}
		}
	}
	onRanks(t, 3, allreduce.Auto, all)
}

// Rank 1 leaves the loop early, in three ways, and nobody may hang.
func TestRankThatLeavesEarlyIsNamed(t *testing.T) {
	broken := identity("broken")
	for name, leave := range map[string]func(vm *ddp.Machine) error{
		"averages": func(vm *ddp.Machine) error { _, err := vm.Average(1, 1); return err },
		"exits":    func(*ddp.Machine) error { return errors.New("out of data") },
		"fails": func(vm *ddp.Machine) error {
			broken.Before = func() error { return errors.New("out of order") }
			return vm.RunAll()
		},
	} {
		t.Run(name, func(t *testing.T) {
			ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
				j := &job{T: t, rank: group.Rank()}
				m := design{batch: 2, hidden: func(_ *model, h *G.Node) *G.Node { return must(G.ApplyOp(gate{zoo.Softsign, broken}, h)) }}.build()
				vm, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), smallBuckets)
				j.ok(err)
				defer vm.Close()
				j.ok(vm.RunAll())
				vm.Reset()
				if j.rank != 1 {
					j.wantError(vm.RunAll(), "rank 1")
				} else if leave(vm) == nil {
					t.Error("leaving gave no error")
				}
			})
		})
	}
}
