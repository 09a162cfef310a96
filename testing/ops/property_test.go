package ops

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// forRecipes checks count graphs, or five times as many in a long run. It
// passes options that choose buckets at random.
func forRecipes(t *testing.T, count uint64, check func(*testing.T, *recipe, []ddp.Option)) {
	if os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
		count *= 5
	}
	for seed := range count {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, opts := newRecipe(rand.New(rand.NewPCG(seed, count))), []ddp.Option{quiet}
			if seed%4 > 0 {
				opts = append(opts, ddp.WithBucketCap(1+r.random.Int64N(600)))
			}
			defer func() {
				if t.Failed() {
					t.Log(r)
				}
			}()
			check(t, r, opts)
		})
	}
}

func TestRandomGraphs(t *testing.T) {
	forRecipes(t, 100, func(t *testing.T, r *recipe, opts []ddp.Option) {
		p := solve(r.twin(), r.args, r.random)
		in := p.instance(tensor.Float64)
		in.check(t, newMachine(t, in.params, append(opts, ddp.WithLoss(in.loss))...))
		// Gorgonia cannot differentiate every graph; where it can, that must serve too.
		if in = p.instance(tensor.Float64); in.differentiate() == nil {
			in.check(t, newMachine(t, in.params, opts...))
		}
	})
}

// An update in the plan must wait for every reader of its weights, and a sharded
// weight must be whole wherever it or a view of it is read.
func TestRandomGraphsTrainAlikeOnShards(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		forRecipes(t, 20, func(t *testing.T, r *recipe, opts []ddp.Option) {
			p := problem{twin: r.twin(), args: r.args}
			p.weights = draw(rand.New(rand.NewPCG(uint64(group.Rank()), 0)), r.shapes[len(r.shapes)-1], false)
			train := func(sharding ddp.Sharding) (weights []float64) {
				in := p.instance(tensor.Float32)
				optimizer, err := optim.Adam(0.01)
				noError(t, err)
				opts := append(opts, ddp.WithLoss(in.loss))
				if sharding != "" {
					opts = append(opts, ddp.WithOptimizer(optimizer), ddp.WithSharding(sharding))
				}
				vm := newMachine(t, in.params, opts...)
				for range 3 {
					run(t, vm)
					noError(t, optimizer.Step(G.NodesToValueGrads(in.params)))
				}
				noError(t, vm.SyncWeights())
				for _, param := range in.params {
					weights = append(weights, zoo.Floats(param.Value())...)
				}
				return append(weights, zoo.Floats(in.read)...)
			}
			want := train("")
			for _, sharding := range []ddp.Sharding{ddp.ShardNone, ddp.ShardOptimizer, ddp.ShardParams} {
				wantClose(t, fmt.Sprint("the outcome with sharding ", sharding), train(sharding), want, 0)
			}
		})
	})
}
