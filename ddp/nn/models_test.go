package nn_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// decoder mixes nn's functions with Gorgonia's. Its tokens are their own targets, one position on.
func decoder(p *nn.Params, dropout float64, recompute bool) (loss *G.Node) {
	const width = 8
	text := array{[]int{2, 5}, true, []float64{1, 4, 2, 6, 3, 5, 5, 1, 0, 0}}.leaf(p.Graph(), tensor.Int, "text")
	tokens, table := must(nn.Slice(text, 1, 0, 4)), p.Normal("table", 1, 7, width)
	x := must(nn.Embedding(tokens, table))
	for layer := range 2 {
		linear := func(name string, x *G.Node, out int) *G.Node {
			return must(nn.Linear(x, p.Normal(fmt.Sprint(name, layer), 0.3, out, x.Shape()[2]), nil))
		}
		block := func(x *G.Node) (*G.Node, error) {
			h := must(nn.RMSNorm(x, p.Ones(fmt.Sprint("norm", layer), width), 1e-5))
			q, k := must(nn.Rotary(must(nn.SplitHeads(linear("q", h, width), 4)), 50)), must(nn.Rotary(must(nn.SplitHeads(linear("k", h, width/2), 2)), 50))
			opts := nn.AttentionOptions{Causal: true, Mask: tokens, Dropout: dropout}
			attended := must(nn.Attention(q, k, must(nn.SplitHeads(linear("v", h, width/2), 2)), opts))
			x = must(G.Add(x, linear("o", must(nn.MergeHeads(attended)), width)))
			h = must(G.HadamardProd(must(nn.SiLU(linear("gate", x, 12))), linear("up", x, 12)))
			return G.Add(x, must(nn.Dropout(linear("down", h, width), dropout)))
		}
		if recompute {
			x = must(nn.Recompute(x, block))
		} else {
			x = must(block(x))
		}
	}
	return must(nn.CrossEntropy(must(nn.Linear(x, table, nil)), must(nn.Slice(text, 1, 1, 5)), nn.CrossEntropyOptions{Ignore: new(0)}))
}

// trained returns all weights after some steps.
func trained(t *testing.T, vm G.VM, params G.Nodes) (weights []float64) {
	t.Helper()
	solver := G.NewVanillaSolver(G.WithLearnRate(0.05))
	for range 4 {
		noError(t, vm.RunAll())
		noError(t, solver.Step(G.NodesToValueGrads(params)))
		vm.Reset()
	}
	for _, param := range params {
		weights = append(weights, floats(param.Value())...)
	}
	return weights
}

func TestAModelTrainsAlikeEverywhere(t *testing.T) {
	weights := map[string][]float64{}
	for name, runner := range runners {
		p := newParams()
		loss := decoder(p, 0, false)
		weights[name] = trained(t, runner(t, loss, p.Nodes()), p.Nodes())
	}
	for name := range runners {
		wantClose(t, "the weights with "+name, weights[name], weights["tape"], 1e-11)
	}
}

func TestRecomputingChangesNoBit(t *testing.T) {
	weights := func(recompute bool) []float64 {
		p := nn.NewParams(G.NewGraph(), tensor.Float32, 1)
		loss := decoder(p, 0.2, recompute)
		return trained(t, machine(t, p.Nodes(), ddp.WithLoss(loss)), p.Nodes())
	}
	wantClose(t, "the weights", weights(true), weights(false), 0)
}

func TestMemory(t *testing.T) {
	peak := func(length int, recompute bool) float64 {
		p := nn.NewParams(G.NewGraph(), tensor.Float32, 1)
		x := G.NewTensor(p.Graph(), tensor.Float32, 3, G.WithShape(1, length, 16), G.WithName("x"))
		mask := G.NewMatrix(p.Graph(), tensor.Int, G.WithShape(1, length), G.WithName("mask"))
		for layer := range 8 {
			block := func(x *G.Node) (*G.Node, error) {
				heads := func(name string, count int) *G.Node {
					return must(nn.SplitHeads(must(nn.Linear(x, p.Zeros(fmt.Sprint(name, layer), 8*count, 16), nil)), count))
				}
				opts := nn.AttentionOptions{Causal: true, Mask: mask, Dropout: 0.1}
				attended := must(nn.MergeHeads(must(nn.Attention(heads("q", 4), heads("k", 2), heads("v", 2), opts))))
				return nn.Linear(attended, p.Zeros(fmt.Sprint("o", layer), 16, 32), nil)
			}
			if recompute {
				x = must(nn.Recompute(x, block))
			} else {
				x = must(block(x))
			}
		}
		return float64(machine(t, p.Nodes(), ddp.WithLoss(total(x)), ddp.WithBucketCap(1<<20)).Plan().PeakMemory)
	}
	long := peak(2048, false)
	if short := peak(512, false); long > 4.1*short {
		t.Errorf("four times the length takes %.1f times the memory", long/short)
	}
	if recomputed := peak(2048, true); recomputed > long/2 {
		t.Errorf("recomputing takes %v bytes, against %v", recomputed, long)
	}
}

func TestAGradientPenalty(t *testing.T) {
	// With y = Σ SiLU(x·wᵀ) at x = 0, ∂y/∂x is half of w's column sums.
	p := newParams()
	w, x := p.Ones("w", 3, 2), array{Shape: []int{1, 2}, Data: []float64{0, 0}}.leaf(p.Graph(), tensor.Float64, "x")
	slopes, err := G.Grad(total(must(nn.SiLU(must(nn.Linear(x, w, nil))))), x)
	noError(t, err)
	penalty := total(must(G.Square(slopes[0])))
	noError(t, machine(t, p.Nodes(), ddp.WithLoss(penalty)).RunAll())
	wantClose(t, "the penalty", floats(penalty.Value()), []float64{4.5}, 1e-12)
	wantClose(t, "its gradient", gradient(t, w), []float64{1.5, 1.5, 1.5, 1.5, 1.5, 1.5}, 1e-12)
}

func TestTensorParallelLinears(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		weights := func(divided bool) (all []float64) {
			p := newParams()
			loss := decoder(p, 0, false)
			named := func(prefixes ...string) G.Nodes {
				return slices.DeleteFunc(p.Nodes(), func(n *G.Node) bool { return !slices.Contains(prefixes, strings.TrimRight(n.Name(), "01")) })
			}
			solver, err := optim.SGD(0.05)
			noError(t, err)
			opts := []ddp.Option{ddp.WithLoss(loss), ddp.WithGroup(group), ddp.WithOptimizer(solver)}
			if divided {
				opts = append(opts, ddp.WithTensorParallel(2, named("o", "down"), named("q", "k", "v", "gate", "up")))
			}
			vm := machine(t, p.Nodes(), opts...)
			for range 3 {
				noError(t, vm.RunAll())
			}
			noError(t, vm.SyncWeights())
			for _, param := range p.Nodes() {
				all = append(all, floats(param.Value())...)
			}
			return all
		}
		wantClose(t, "the weights", weights(true), weights(false), 1e-12)
	})
}

func TestRanksWithOtherSettingsAreRefused(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		rank := float64(group.Rank())
		for _, c := range []struct {
			mention        string
			dropout, scale float64
		}{{"dropout 0.1", 0.1 * rank, 1}, {"factor", 0, 1 + rank}} {
			p := newParams()
			loss := must(nn.Scale(decoder(p, c.dropout, false), c.scale))
			_, err := ddp.NewMachine(p.Graph(), p.Nodes(), ddp.WithLoss(loss), ddp.WithGroup(group))
			wantError(t, err, c.mention)
		}
	})
}
