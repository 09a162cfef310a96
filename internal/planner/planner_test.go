package planner

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/split"
	"gorgonia.org/tensor"
)

// Ranks differ in their place and in their batch's size, and share only the
// agreed profile, whatever noise went into it.
func TestRanksWithOneProfileIssueTheSameCollectives(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 10))
	for trial := range 120 {
		build := []func(zoo.Config) *zoo.Model{zoo.MLP, zoo.GPT, zoo.ResNet, zoo.AutoEncoder}[trial%4]
		world, width := 2+random.IntN(3), 2*(4+random.IntN(100))
		settings := Settings{Config: distribute.Config{Optimizer: true, CheckFinite: true, Sharding: distribute.Sharding(random.IntN(3))}}
		settings.Resident, settings.Schedule.GatherLimit = settings.Sharding != distribute.ShardNone, random.IntN(3)
		var profile Profile
		var want []int
		for rank := range world {
			m := build(zoo.Config{Dtype: tensor.Float32, Batch: 2 + rank, In: 4, Width: width, Depth: 2, Out: 5, Seq: 3, Heads: 2})
			model, err := importer.Analyse(m.Graph, importer.Config{Params: m.Params, Loss: m.Loss, Replicas: world, SyncBatchNorm: true})
			if err != nil {
				t.Fatal(err)
			}
			member := distribute.Member{Rank: rank, Size: world}
			settings.Scopes = [...]distribute.Member{program.Replicas: member, program.Partners: {Size: 1}, program.World: member}
			p, err := New(model, settings)
			if err != nil {
				t.Fatal(err)
			}
			if rank == 0 {
				costs := cost.Model{Measured: map[string]float64{}}
				costs.Links[program.World] = cost.Network(world, 1e8*(1+100*random.Float64()), 1e-4*random.Float64())
				for _, in := range p.Measurable() {
					costs.Measured[cost.Signature(in)] = 10 * random.Float64() * cost.Estimate(in)
				}
				profile = p.Profile(&costs)
			}
			got := collectives(t, p, profile)
			if rank == 0 {
				want = got
			}
			if !slices.Equal(got, want) {
				t.Fatalf("trial %d: rank %d issues %v, rank 0 %v", trial, rank, got, want)
			}
		}
	}
}

// On a slow link nearly all buckets still queue when the backward pass ends. The
// finite check passes only as many as it takes to hide the updates.
func TestHoldsBackOnlyWhatHidesTheUpdates(t *testing.T) {
	m := zoo.MLP(zoo.Config{Dtype: tensor.Float32, Batch: 2, In: 64, Width: 64, Depth: 20, Out: 64})
	model, err := importer.Analyse(m.Graph, importer.Config{Params: m.Params, Loss: m.Loss, Replicas: 2})
	if err != nil {
		t.Fatal(err)
	}
	settings := Settings{Config: distribute.Config{Optimizer: true, CheckFinite: true}, ByCap: true, Caps: split.Options{Cap: 16 << 10}}
	settings.Scopes = [...]distribute.Member{program.Replicas: {Size: 2}, program.Partners: {Size: 1}, program.World: {Size: 2}}
	p, err := New(model, settings)
	if err != nil {
		t.Fatal(err)
	}
	var costs cost.Model
	costs.Links[program.World] = cost.Network(2, 1e6, 0)
	profile := p.Profile(&costs)
	for _, updateOverWire := range []float64{0.05, 0.2, 0.4} {
		profile.UpdatePerByte = updateOverWire * profile.Links[program.World].PerByte
		if err := p.Bucket(profile); err != nil {
			t.Fatal(err)
		}
		want := schedule.Slowest * updateOverWire * float64(len(p.Layout.Buckets))
		if held := float64(p.Layout.Held); math.Abs(held-want) > 1 {
			t.Errorf("updates that take %v of the wire's time hold %v of %d buckets, want about %.1f", updateOverWire, held, len(p.Layout.Buckets), want)
		}
	}
}

// collectives returns each start's kind and length, and checks that the buckets hold every element once.
func collectives(t *testing.T, p *Planner, profile Profile) (issued []int) {
	t.Helper()
	if err := p.Bucket(profile); err != nil {
		t.Fatal(err)
	}
	step, err := p.Train(false)
	if err != nil {
		t.Fatal(err)
	}
	sent := map[*distribute.Param]int{}
	for _, in := range step.Program {
		if in.Op != program.Start {
			continue
		}
		issued = append(issued, int(in.Collective.Kind), in.Out[0].Count())
		if b := step.Carries[in.Collective]; b != nil && in.Collective.Kind != program.AllGather {
			for _, param := range b.Params {
				sent[param] += min(b.Hi, param.Offset+param.Len()) - max(b.Lo, param.Offset)
			}
		}
	}
	for _, param := range p.Params {
		if sent[param] != param.Len() {
			t.Fatalf("%d of the %d elements of %s are sent", sent[param], param.Len(), param.Name)
		}
	}
	return issued
}
