package ddp_test

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// newRecurrent applies three layers in turn, nine times over.
func newRecurrent(batch int) *zoo.Model {
	const width = 100
	m := &zoo.Model{Graph: G.NewGraph()}
	params := nn.NewParams(m.Graph, tensor.Float32, 1)
	for layer := range 3 {
		params.Normal(fmt.Sprint("layer", layer), 0.1, width, width)
	}
	m.Params = params.Nodes()
	h := G.NewMatrix(m.Graph, tensor.Float32, G.WithShape(batch, width), G.WithName("start"), G.WithInit(G.Ones()))
	for turn := range 27 {
		h = G.Must(G.Tanh(G.Must(G.Mul(h, m.Params[turn%3]))))
	}
	m.Loss = G.Must(G.Mean(G.Must(G.Square(h))))
	return m
}

// The compiler treats a shared weight differently by the size of the batch, but
// sharded ranks must still gather it at the same points.
func TestShardedRanksAgreeWhateverTheirBatches(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		trained := func(sharding ddp.Sharding) G.Nodes {
			m := newRecurrent([]int{1, 40, 300}[group.Rank()])
			train(t, machine(t, m, ddp.WithOptimizer(momentum(t)), ddp.WithSharding(sharding), ddp.WithBucketCap(1), quickLink), 2)
			return m.Params
		}
		wantClose(t, trained(ddp.ShardParams), trained(ddp.ShardNone), 0)
	})
}
