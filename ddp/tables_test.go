package ddp_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

const tableRows, tableWidth = 6000, 12

// recommender looks up two lists of rows in one table.
type recommender struct {
	zoo.Model
	table, targets *G.Node
	ids            [2]*G.Node
}

// newRecommender with dense adds a term of zero that uses the whole table, which is then like any other weight.
func newRecommender(batch int, dense bool) *recommender {
	r := &recommender{}
	r.Graph = G.NewGraph()
	params := nn.NewParams(r.Graph, tensor.Float32, 1)
	r.table = params.Normal("table", 1, tableRows, tableWidth)
	var rows [2]*G.Node
	for i, name := range []string{"users", "items"} {
		r.ids[i] = G.NodeFromAny(r.Graph, tensor.New(tensor.WithBacking(make([]int, batch))), G.WithName(name))
		rows[i] = G.Must(nn.Embedding(r.ids[i], r.table))
	}
	r.targets = G.NodeFromAny(r.Graph, tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(batch, 2)), G.WithName("targets"))
	scores := G.Must(G.Mul(G.Must(G.HadamardProd(rows[0], rows[1])), params.Normal("head", 0.3, tableWidth, 2)))
	r.Loss, r.Params = G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(scores, r.targets)))))), params.Nodes()
	if dense {
		r.Loss = G.Must(G.Add(r.Loss, G.Must(G.Sum(G.Must(nn.Scale(G.Must(G.Tanh(r.table)), 0))))))
	}
	return r
}

// feed draws from a few rows at each end of the table, so that ranks and steps share some.
func (r *recommender) feed(seed int) {
	random := rand.New(rand.NewPCG(uint64(seed), 3))
	for _, ids := range r.ids {
		for i := range ids.Value().Data().([]int) {
			ids.Value().Data().([]int)[i] = (tableRows + random.IntN(60) - 30) % tableRows
		}
	}
	for i := range r.targets.Value().Data().([]float32) {
		r.targets.Value().Data().([]float32)[i] = float32(random.NormFloat64())
	}
}

// train makes steps with and without accumulation, one that fails, and some in which the last rank has joined.
func (r *recommender) train(t *testing.T, vm *ddp.Machine, solver G.Solver) {
	t.Helper()
	update := func() error { return solver.Step(G.NodesToValueGrads(r.Params)) }
	for step := range 8 - 2*(vm.Rank()/2) {
		for run := range step % 3 {
			r.feed(1000*run + 100*step + vm.Rank() + 50)
			ok(t, vm.Accumulate())
		}
		r.feed(100*step + vm.Rank())
		if step == 3 {
			if vm.Rank() == 1 {
				r.targets.Value().Data().([]float32)[0] = float32(math.Inf(1))
			}
			if err := vm.RunAll(); !errors.As(err, new(*ddp.NonFiniteError)) {
				t.Fatalf("got the error %v, want a NonFiniteError", err)
			}
			continue
		}
		ok(t, vm.RunAll())
		ok(t, update())
	}
	ok(t, vm.Join(update))
	ok(t, vm.SyncWeights())
}

func sendsRows(vm *ddp.Machine) bool {
	return slices.ContainsFunc(vm.Plan().Buckets, func(b ddp.Bucket) bool { return b.ByRows && b.Bytes < tableRows*tableWidth/8 })
}

// Ranks have batches of different sizes.
func TestTablesSendOnlyTouchedRowsAndChangeNoBit(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		for _, c := range []struct {
			outside bool
			opts    []ddp.Option
		}{{false, nil}, {true, nil}, {false, []ddp.Option{ddp.WithClipNorm(0.1)}}, {true, []ddp.Option{ddp.WithClipNorm(0.1), ddp.WithoutOverlap()}}} {
			var models []*recommender
			for _, dense := range []bool{false, true} {
				r, solver := newRecommender(5+group.Rank(), dense), adam(t)
				opts := append(slices.Clip(c.opts), ddp.WithUnevenData(), quickLink)
				if !c.outside {
					opts = append(opts, ddp.WithOptimizer(solver))
				}
				vm := machine(t, &r.Model, opts...)
				r.train(t, vm, solver)
				if sendsRows(vm) == dense {
					t.Errorf("dense %t: the plan is\n%v", dense, vm.Plan())
				}
				models = append(models, r)
			}
			wantClose(t, models[0].Params, models[1].Params, 0)
		}
	})
}

func lazyAdam(t *testing.T) *optim.Optimizer {
	t.Helper()
	optimizer, err := optim.LazyAdam(0.01)
	ok(t, err)
	return optimizer
}

// A lazy table has no dense gradient by default, and has one under sharding.
func TestLazyTablesTrainAlikeWithAndWithoutADenseGradient(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		var models []*recommender
		for _, sharding := range []ddp.Sharding{ddp.ShardNone, ddp.ShardOptimizer, ddp.ShardParams} {
			r, solver := newRecommender(5+group.Rank(), false), lazyAdam(t)
			vm := machine(t, &r.Model, ddp.WithOptimizer(solver), ddp.WithSharding(sharding), ddp.WithUnevenData(), ddp.WithClipNorm(0.1), quickLink)
			r.train(t, vm, solver)
			models = append(models, r)
			const table = 4 * tableRows * tableWidth
			if plan := vm.Plan(); sharding == ddp.ShardNone && (!sendsRows(vm) || plan.PeakMemory > 3.5*table) {
				t.Errorf("with a table of %d bytes the plan is\n%v", table, plan)
			}
		}
		wantClose(t, models[1].Params, models[0].Params, 0)
		wantClose(t, models[2].Params, models[0].Params, 1e-5) // it sums accumulated runs in another order
	})
}

// What one machine leaves for a solver, another's optimizer takes over, in any row.
func TestTablesTakeOverAnotherMachinesGradient(t *testing.T) {
	twoLosses := func(dense bool, solver *optim.Optimizer) (*recommender, error) {
		r := newRecommender(5, dense)
		decay := G.Must(G.Mean(G.Must(G.Square(r.table))))
		first, err := ddp.NewMachine(r.Graph, G.Nodes{r.table}, ddp.WithLoss(decay))
		ok(t, err)
		defer first.Close()
		second := machine(t, &r.Model, ddp.WithOptimizer(solver), quickLink)
		for step := range 4 {
			r.feed(step)
			if step == 1 {
				ok(t, first.RunAll())
			}
			if err := second.RunAll(); err != nil {
				return nil, err
			}
		}
		return r, nil
	}
	byRows, err := twoLosses(false, momentum(t))
	ok(t, err)
	dense, err := twoLosses(true, momentum(t))
	ok(t, err)
	wantClose(t, byRows.Params, dense.Params, 0)
	_, err = twoLosses(false, lazyAdam(t))
	wantError(t, err, "a lazy optimizer cannot take that over")
}

func TestTablesAllocateNothing(t *testing.T) {
	r := newRecommender(5, false)
	vm, step := machine(t, &r.Model, ddp.WithOptimizer(lazyAdam(t)), ddp.WithClipNorm(1), quickLink), 0
	r.feed(0)
	train(t, vm, 1)
	if allocations := testing.AllocsPerRun(10, func() {
		step++
		r.ids[0].Value().(*tensor.Dense).Ints()[0] = step
		ok(t, vm.RunAll())
	}); allocations > 0 {
		t.Errorf("a step allocates %v times", allocations)
	}
}

// newSpeller looks up so many of ten letters, of which the last is never seen. With
// apart, a product with 1 that the compiler cannot see keeps the rows from the layer.
func newSpeller(letters int, apart bool) *zoo.Model {
	m, ids := &zoo.Model{Graph: G.NewGraph()}, make([]int, letters)
	for i := range ids {
		ids[i] = i * i % 9
	}
	params := nn.NewParams(m.Graph, tensor.Float64, 1)
	rows := G.Must(nn.Embedding(G.NodeFromAny(m.Graph, tensor.New(tensor.WithBacking(ids)), G.WithName("ids")), params.Normal("table", 1, 10, 144)))
	if apart {
		rows = G.Must(G.HadamardProd(rows, G.NewMatrix(m.Graph, tensor.Float64, G.WithShape(letters, 144), G.WithName("ones"), G.WithInit(G.Ones()))))
	}
	hidden := G.Must(G.Tanh(G.Must(G.Mul(rows, params.Normal("layer", 0.1, 144, 12)))))
	m.Loss, m.Params = G.Must(G.Mean(G.Must(G.Square(G.Must(G.Mul(hidden, params.Normal("head", 0.3, 12, 3))))))), params.Nodes()
	return m
}

// Only the ranks with the larger batches multiply the whole table.
func TestSmallTablesTrainAlikeWhicheverComesFirst(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		for _, optimizer := range []func(*testing.T) *optim.Optimizer{momentum, lazyAdam} {
			trained := func(apart bool, sharding ddp.Sharding) G.Nodes {
				m := newSpeller(5+30*group.Rank(), apart)
				train(t, machine(t, m, ddp.WithOptimizer(optimizer(t)), ddp.WithSharding(sharding), ddp.WithBucketCap(1), quickLink), 3)
				return m.Params
			}
			plain := trained(false, ddp.ShardNone)
			wantClose(t, plain, trained(true, ddp.ShardNone), 1e-10)
			wantClose(t, trained(false, ddp.ShardOptimizer), plain, 0)
			wantClose(t, trained(false, ddp.ShardParams), plain, 0)
		}
	})
}
