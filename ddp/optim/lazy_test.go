package optim_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// lookups is the model of testdata/lazy.py.
type lookups struct {
	table, layer, loss *G.Node
	rows               []int
}

func newLookups() *lookups {
	g := G.NewGraph()
	m := &lookups{table: G.NodeFromAny(g, wave(1, 90, 7), G.WithName("table")), layer: G.NodeFromAny(g, wave(2, 7, 3), G.WithName("layer")), rows: make([]int, 6)}
	picked := G.Must(G.ByIndices(m.table, G.NodeFromAny(g, tensor.New(tensor.WithBacking(m.rows)), G.WithName("rows")), 0))
	mask := G.NodeFromAny(g, zoo.Fill(tensor.Float64, func(i int) float64 { return float64(1 - i/15) }, 6, 3), G.WithName("mask"))
	output := G.Must(G.Tanh(G.Must(G.Add(G.Must(G.Mul(picked, m.layer)), G.NewConstant(1.0)))))
	m.loss = G.Must(G.Sum(G.Must(G.Square(G.Must(G.HadamardProd(output, mask))))))
	return m
}

func (m *lookups) feed(step, run int) {
	for i := range m.rows {
		m.rows[i] = (11*step + 5*run + i*i*4) % 45 * 2
	}
}

// The run is stopped halfway and resumed with other sharding. A shard ends inside a row.
func TestLazyAdamMatchesSparseAdam(t *testing.T) {
	var torch struct{ Table, Layer []float64 }
	text, err := os.ReadFile("testdata/lazy.json")
	ok(t, err)
	ok(t, json.Unmarshal(text, &torch))
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		for first := range shardings {
			var m *lookups
			for leg := range 2 {
				m = newLookups()
				o := must(optim.LazyAdam(0.05, optim.WithEpsilon(1e-3), optim.WithGroup(G.Nodes{m.layer}, optim.WithLearningRate(0.02))))
				vm, err := ddp.NewMachine(m.loss.Graph(), G.Nodes{m.table, m.layer},
					ddp.WithLoss(m.loss), ddp.WithOptimizer(o), ddp.WithSharding(shardings[(first+leg)%len(shardings)]))
				ok(t, err)
				if leg == 1 {
					_, err := checkpoint.Load(path, checkpoint.Run{Machine: vm})
					ok(t, err)
				}
				for step := 3 * leg; step < 3*leg+3; step++ {
					m.feed(step, group.Rank())
					ok(t, vm.Accumulate())
					m.feed(step, 2+group.Rank())
					ok(t, vm.RunAll())
				}
				ok(t, checkpoint.Save(path, checkpoint.Run{Machine: vm}, nil))
				ok(t, vm.SyncWeights())
				ok(t, vm.Close())
			}
			wantValues(t, fmt.Sprint("the table, from ", shardings[first]), m.table.Value(), torch.Table, 1e-12)
			wantValues(t, fmt.Sprint("the layer, from ", shardings[first]), m.layer.Value(), torch.Layer, 1e-12)
		}
	})
}

func TestLazyAdamIsAdamWithoutATable(t *testing.T) {
	lazy, dense := newNet(t).start(ddp.WithOptimizer(must(optim.LazyAdam(0.1)))), newNet(t).start(ddp.WithOptimizer(must(optim.Adam(0.1))))
	for step := range 3 {
		lazy.run(step)
		dense.run(step)
	}
	lazy.wantWeightsOf(dense, "lazy Adam", 0)
	wantErrors(t, map[string]error{"ddp.WithOptimizer": must(optim.LazyAdam(0.1)).Step([]G.ValueGrad{ones(2)})})
}
