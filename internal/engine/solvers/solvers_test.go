package solvers

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func randomTensor(dtype tensor.Dtype, seed uint64, shape ...int) *tensor.Dense {
	random := rand.New(rand.NewPCG(seed, 1))
	return zoo.Fill(dtype, func(int) float64 { return random.NormFloat64() }, shape...)
}

func parameter(dtype tensor.Dtype, name string, shape ...int) *G.Node {
	node := G.NodeFromAny(G.NewGraph(), randomTensor(dtype, 0, shape...), G.WithName(name))
	G.WithGrad(randomTensor(dtype, 1, shape...))(node)
	return node
}

func gradientOf(t testing.TB, node *G.Node) *tensor.Dense {
	gradient, err := node.Grad()
	if err != nil {
		t.Fatal(err)
	}
	return gradient.(*tensor.Dense)
}

func equipped(t testing.TB, nodes ...*G.Node) *G.Node {
	pool := workers.New(min(2, runtime.GOMAXPROCS(0)))
	t.Cleanup(pool.Close)
	equipment := NewEquipment(nodes, pool)
	equipment.Equip()
	t.Cleanup(equipment.Close)
	return nodes[0]
}

var makers = map[string]func(...G.SolverOpt) G.Solver{
	"VanillaSolver": func(opts ...G.SolverOpt) G.Solver { return G.NewVanillaSolver(opts...) },
	"Momentum":      func(opts ...G.SolverOpt) G.Solver { return G.NewMomentum(opts...) },
	"AdamSolver":    func(opts ...G.SolverOpt) G.Solver { return G.NewAdamSolver(opts...) },
	"RMSPropSolver": func(opts ...G.SolverOpt) G.Solver { return G.NewRMSPropSolver(opts...) },
	"AdaGradSolver": func(opts ...G.SolverOpt) G.Solver { return G.NewAdaGradSolver(opts...) },
}

func TestSolversKeepTheirOwnBits(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("elsewhere Go fuses the standard engine's products into its sums")
	}
	everything := []G.SolverOpt{G.WithL1Reg(0.01), G.WithL2Reg(0.02), G.WithBatchSize(3), G.WithClip(0.3), G.WithLearnRate(0.1)}
	for kind, newSolver := range makers {
		for _, dtype := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
			for _, opts := range [][]G.SolverOpt{nil, everything} {
				for _, shape := range [][]int{{601, 67}, {1, 5}, {1, 1}, {3}} {
					plain, fast := parameter(dtype, "w", shape...), equipped(t, parameter(dtype, "w", shape...))
					for _, node := range []*G.Node{plain, fast} {
						solver := newSolver(opts...)
						for step := range uint64(5) {
							copy(gradientOf(t, node).Raw, randomTensor(dtype, step+1, shape...).Raw)
							if err := solver.Step([]G.ValueGrad{node}); err != nil {
								t.Fatal(err)
							}
						}
					}
					what := fmt.Sprintf("%s with %d options on %v%v", kind, len(opts), dtype, shape)
					if !slices.Equal(zoo.Floats(plain.Value()), zoo.Floats(fast.Value())) {
						t.Errorf("%s gives other weights", what)
					}
					want := []Stepper{{Name: "gorgonia." + kind, Stateful: kind != "VanillaSolver"}}
					if got := WatchOf(fast).Steppers(); !slices.Equal(got, want) {
						t.Errorf("%s is noted as %v", what, got)
					}
				}
			}
		}
	}
}

// A program's own arithmetic on a gradient is the standard engine's, and is no solver's step.
func TestProgramsArithmeticIsUnchanged(t *testing.T) {
	type operation func(a, b *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error)
	ops := []operation{
		func(a, b *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Sub(a, b, opts...)
		},
		func(a, b *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Div(b, a, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Sub(2.5, a, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Div(a, 2.5, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Mul(a, 0.5, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Sign(a, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Square(a, opts...)
		},
		func(a, _ *tensor.Dense, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
			return tensor.Clamp(a, -0.5, 1.0, opts...)
		},
		func(a, _ *tensor.Dense, _ ...tensor.FuncOpt) (tensor.Tensor, error) {
			return a.Clone().(*tensor.Dense).Sum()
		},
	}
	idle := NewIdle("AdamSolver")
	for number, op := range ops {
		for mode := range 4 * 2 {
			var results [3][]float64
			for i, equip := range []func(*G.Node){func(*G.Node) {}, func(n *G.Node) { equipped(t, n) }, idle.Equip} {
				node := parameter(tensor.Float64, "w", 40, 40)
				equip(node)
				a, b, c := gradientOf(t, node), node.Value().(*tensor.Dense), randomTensor(tensor.Float64, 5, 40, 40)
				if mode >= 4 && b.T() != nil {
					t.Fatal("cannot transpose")
				}
				result, err := op(a, b, [][]tensor.FuncOpt{nil, {tensor.UseUnsafe()}, {tensor.WithIncr(c)}, {tensor.WithReuse(c)}}[mode%4]...)
				if err != nil {
					t.Fatal(err)
				}
				results[i] = slices.Concat(zoo.Floats(result), zoo.Floats(a), zoo.Floats(b), zoo.Floats(c))
				if !slices.Equal(results[i], results[0]) || len(WatchOf(node).Steppers()) > 0 {
					t.Errorf("operation %d in mode %d differs on engine %d, or is noted as %v", number, mode, i, WatchOf(node).Steppers())
				}
			}
		}
	}
}

// Two solvers share the parameter's spare memory, and neither may get the other's moments.
func TestSolversReuseTheirMemory(t *testing.T) {
	for kind, newSolver := range makers {
		plain, fast := parameter(tensor.Float32, "w", 500, 500), equipped(t, parameter(tensor.Float32, "w", 500, 500))
		gradient := randomTensor(tensor.Float32, 1, 500, 500)
		var before, after runtime.MemStats
		for _, node := range []*G.Node{plain, fast} {
			pair := []G.Solver{newSolver(G.WithL2Reg(0.1)), newSolver(G.WithLearnRate(0.1))}
			for step := range 12 {
				if step == 6 {
					runtime.ReadMemStats(&before)
				}
				copy(gradientOf(t, node).Raw, gradient.Raw[4*step:])
				if err := pair[step%2].Step([]G.ValueGrad{node}); err != nil {
					t.Fatal(err)
				}
			}
			runtime.ReadMemStats(&after)
		}
		if bytes := after.TotalAlloc - before.TotalAlloc; bytes > uint64(len(gradient.Raw)) {
			t.Errorf("%s allocates %d bytes in six steps", kind, bytes)
		}
		if !slices.EqualFunc(zoo.Floats(plain.Value()), zoo.Floats(fast.Value()), func(a, b float64) bool { return math.Abs(a-b) < 1e-5 }) {
			t.Errorf("%s gives other weights", kind)
		}
	}
}

// Calls are put off only while no other engine can come between them.
func TestSolverMayMixEngines(t *testing.T) {
	for kind, newSolver := range makers {
		for foreign := range 4 {
			var weights [2][]float64
			for i := range weights {
				node, solver := parameter(tensor.Float64, "w", 50, 50), newSolver(G.WithL2Reg(0.1), G.WithBatchSize(2))
				for step := range 4 {
					if i == 1 && step >= foreign {
						equipped(t, node)
					}
					if step%2 == foreign%2 { // as when the program binds a new tensor after the run
						tensor.WithEngine(tensor.StdEng{})(node.Value().(*tensor.Dense))
					}
					copy(gradientOf(t, node).Raw, randomTensor(tensor.Float64, uint64(step), 50, 50).Raw)
					if err := solver.Step([]G.ValueGrad{node}); err != nil {
						t.Fatal(err)
					}
				}
				weights[i] = zoo.Floats(node.Value())
			}
			if !slices.EqualFunc(weights[0], weights[1], func(a, b float64) bool { return math.Abs(a-b) < 1e-13 }) {
				t.Errorf("%s gives other weights if it has our engine from step %d", kind, foreign)
			}
		}
	}
}

func TestAdamWIsRefused(t *testing.T) {
	err := G.NewAdamW().Step([]G.ValueGrad{equipped(t, parameter(tensor.Float32, "w", 4, 4))})
	if err == nil || !strings.Contains(err.Error(), "never changes the weights") {
		t.Errorf("got the error %v", err)
	}
}

func TestNewOptimizerReplacesTheOthersUntilTheyStepAgain(t *testing.T) {
	steppers := map[rune]*Stepper{'a': {Name: "a"}, 'b': {Name: "b"}, 'c': {Name: "c"}}
	for steps, want := range map[string]string{"aab": "b", "aba": "ab", "ababc": "c", "abcac": "ac", "abcabc": "abc"} {
		w := WatchOf(parameter(tensor.Float32, "w", 2))
		for _, name := range steps {
			w.Note(steppers[name])
		}
		var names []string
		for _, s := range w.Steppers() {
			names = append(names, s.Name)
		}
		if slices.Sort(names); strings.Join(names, "") != want {
			t.Errorf("after %s, %v are in use; want %s", steps, names, want)
		}
	}
}

func TestWatchGoesWithItsNode(t *testing.T) {
	node := parameter(tensor.Float32, "w", 2)
	NewEquipment(G.Nodes{node}, nil).Equip()
	key := weak.Make(node)
	for range 1000 {
		if _, kept := watches.Load(key); !kept {
			return
		}
		runtime.GC()
		time.Sleep(10 * time.Millisecond)
	}
	t.Error("the watch of a dropped node is still kept")
}

// The layers are those of a perceptron with four million weights.
func BenchmarkStep(b *testing.B) {
	for _, kind := range []string{"AdamSolver", "RMSPropSolver", "Momentum", "VanillaSolver"} {
		for _, engine := range []string{"standard", "vector", "idle"} {
			b.Run(kind+"/"+engine, func(b *testing.B) {
				var params G.Nodes
				idle := NewIdle(kind)
				for range 4 {
					params = append(params, parameter(tensor.Float32, "w", 1024, 1024), parameter(tensor.Float32, "b", 1, 1024))
				}
				if engine == "vector" {
					equipped(b, params...)
				}
				solver, gradient := makers[kind](), randomTensor(tensor.Float32, 1, 1024, 1024)
				for b.Loop() {
					for _, param := range params {
						copy(gradientOf(b, param).Raw, gradient.Raw)
						if engine == "idle" {
							idle.Equip(param)
						}
					}
					if err := solver.Step(G.NodesToValueGrads(params)); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
