package distribute

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func newParam(name string, shape ...int) *Param {
	port := ir.NewPort(name, prim.Float64, shape...)
	port.Gradient = &program.Buffer{Name: "∇" + name, DType: prim.Float64, Len: port.Buffer.Len, Class: program.State}
	return &Param{Name: name, Port: port}
}

// backward returns an instruction that makes a parameter's gradient its weights times a scalar.
func backward(p *Param, x *program.Buffer) *program.Instr {
	in, weights := program.NewMap(), whole(p.Port.Buffer)
	in.Phase, in.Label = program.Backward, p.Name
	product := in.Apply(prim.Mul, in.Load(weights), in.Load(whole(x).Expand(weights.Shape)))
	return in.Yield(whole(p.Port.Gradient).With(program.AddIfAccumulating), product, program.NoReduce)
}

// lookup returns an instruction that adds terms to some rows of a table's gradient.
func lookup(p *Param, terms, rows *program.Buffer) *program.Instr {
	return &program.Instr{
		Op: program.ScatterAdd, Phase: program.Backward, Label: p.Name,
		In:  []program.Operand{program.Contiguous(terms, 0, 1, rows.Len, p.Width), whole(rows)},
		Out: []program.Operand{program.Contiguous(p.Port.Gradient, 0, 1, p.Len()/p.Width, p.Width).With(program.AddIfAccumulating)},
	}
}

// outline lists a step's computations, collectives and updates.
func outline(p program.Program) string {
	var words []string
	for _, in := range p {
		switch {
		case in.Op == program.Start:
			words = append(words, fmt.Sprint(in.Collective.Kind, " ", in.Collective.Name))
			if scope := in.Collective.Scope; scope != program.World {
				words[len(words)-1] += fmt.Sprint(" among ", scope)
			}
		case in.Op == program.Update:
			words = append(words, fmt.Sprintf("update %s[%d]", in.Label, in.Out[0].Count()))
		case in.Phase == program.Backward:
			words = append(words, "∇"+in.Label)
		}
	}
	return strings.Join(words, ", ")
}

func TestEachRewriteOfTwoSubgraphs(t *testing.T) {
	for name, c := range map[string]struct {
		change   func(c *Config, a *Param)
		deferred int
		want     string
	}{
		"plain": {want: "∇b, all-reduce bucket 0, ∇a, all-reduce bucket 1, all-reduce finite check, update b[1000], update a[1000]"},
		"deferred": {
			deferred: 1, want: "∇b, all-reduce bucket 0, ∇a, all-reduce finite check, all-reduce bucket 1, update b[1000], update a[1000]",
		},
		"serial": {
			change: func(c *Config, _ *Param) { c.Serial = true },
			want:   "∇b, ∇a, all-reduce bucket 0, all-reduce bucket 1, all-reduce finite check, update b[1000], update a[1000]",
		},
		"ignored": {
			change: func(_ *Config, a *Param) { a.Ignored = true },
			want:   "∇b, all-reduce bucket 0, ∇a, all-reduce finite check, update b[1000], update a[1000]",
		},
		"sharded optimizer": {
			change: func(c *Config, _ *Param) { c.Sharding = ShardOptimizer },
			want: "∇b, reduce-scatter bucket 0, ∇a, reduce-scatter bucket 1, all-reduce finite check, " +
				"update a[256], all-gather bucket 1, update b[256], all-gather bucket 0",
		},
		"sharded parameters": {
			change: func(c *Config, _ *Param) { c.Sharding = ShardParams },
			want: "all-gather bucket 0, ∇b, all-gather bucket 1, reduce-scatter bucket 0, ∇a, reduce-scatter bucket 1, " +
				"all-reduce finite check, update b[256], update a[256]",
		},
		"hybrid": {
			change: func(c *Config, _ *Param) { c.Sharding, c.HostSizes = ShardOptimizer, []int{2, 2} },
			want: "∇b, all-reduce bucket 0, ∇a, all-reduce bucket 1, all-reduce finite check, " +
				"update a[512], all-gather bucket 1 among local ranks, update b[512], all-gather bucket 0 among local ranks",
		},
	} {
		a, b, x := newParam("a", 1000), newParam("b", 1000), ir.NewPort("x", prim.Float64, 1).Buffer
		config := Config{
			DType: prim.Float64, Wire: prim.Float64, Scopes: (&job{hosts: []int{0, 0, 1, 1}, partners: 1}).scopes(0),
			Optimizer: true, Resident: true, CheckFinite: true,
		}
		if c.change != nil {
			c.change(&config, a)
		}
		layout := NewLayout(config, []*Param{a, b}, [][]*Param{filter([]*Param{a}, func(p *Param) bool { return !p.Ignored }), {b}}, 0)
		layout.Deferred = c.deferred
		base := program.Program{backward(b, x), backward(a, x)}
		before := base.String()
		step, err := layout.Train(base, Options{})
		if got := outline(step.Program); err != nil || got != c.want {
			t.Errorf("%s: got %v and\n%s\nwant\n%s", name, err, got, c.want)
		}
		if base.String() != before {
			t.Errorf("%s: the base program has changed", name)
		}
	}
}

// trial is a job with random options. Its parameters are dense ones, and last a table.
type trial struct {
	job
	config          Config
	sizes           []int
	ignored, absent int // the parameters that are ignored and that have no gradient, or -1
	byRows, lazy    bool
	piece, deferred int
	cuts            uint64 // a bit for each parameter that begins a subgraph
	seed            uint64
}

const (
	tableRows, tableWidth = 90, 7
	steps, runs           = 4, 2
	poisonedStep          = 2
)

var rule = prim.Rule{Method: prim.Adam, LearningRate: 0.1, Beta1: 0.9, Beta2: 0.99, Epsilon: 0.1}

func randomTrial(random *rand.Rand) *trial {
	sometimes := func() bool { return random.IntN(3) == 0 }
	hosts := [][]int{{0}, {0, 0}, {0, 1, 2}, {0, 0, 1, 1}, {0, 0, 0, 1, 1}, {0, 1, 1}}[random.IntN(6)]
	tr := &trial{job: job{hosts: hosts, partners: 1}, ignored: -1, absent: -1, lazy: sometimes(), cuts: random.Uint64(), seed: random.Uint64()}
	tr.config = Config{
		DType: prim.Float64, Wire: prim.Float64, HostMemory: !sometimes(), Optimizer: true, Moments: 2, Resident: true, CheckFinite: true,
		Sharding: Sharding(max(0, random.IntN(4)-1)), Uneven: sometimes(), Serial: random.IntN(6) == 0, ClipNorm: float64(random.IntN(2)),
	}
	for range 1 + random.IntN(5) {
		tr.sizes = append(tr.sizes, 1+random.IntN(1500))
	}
	if sometimes() {
		tr.absent = random.IntN(len(tr.sizes))
	}
	tr.sizes = append(tr.sizes, tableRows*tableWidth)
	switch c := &tr.config; {
	case c.Sharding == ShardNone:
		tr.deferred, tr.byRows = random.IntN(3), c.HostMemory && !sometimes()
		if sometimes() {
			tr.ignored = random.IntN(len(tr.sizes) - 1)
		}
	case sometimes():
		c.HostSizes = make([]int, slices.Max(hosts)+1)
		for _, host := range hosts {
			c.HostSizes[host]++
		}
	}
	if tr.config.Sharding != ShardParams {
		tr.piece = 300 * random.IntN(3)
	}
	return tr
}

// batch is what one rank has in one run.
type batch struct {
	idle  bool
	x     float64
	rows  []int64
	terms []float64
}

// batchOf looks up one row, or so many that ranks send bitmaps. Rank 0 always has data.
func (tr *trial) batchOf(rank, step, run int) batch {
	random := rand.New(rand.NewPCG(tr.seed, uint64(100*rank+10*step+run)))
	b := batch{idle: tr.config.Uneven && rank > 0 && (rank+step)%2 == 0, x: random.NormFloat64()}
	for range []int{1, 5 + rank}[step%2] {
		b.rows = append(b.rows, random.Int64N(tableRows))
		for range tableWidth {
			b.terms = append(b.terms, random.NormFloat64())
		}
	}
	if step == poisonedStep && rank == 0 && run == 0 {
		b.terms[0] = math.NaN()
	}
	return b
}

func firstWeight(param, i int) float64 { return math.Sin(float64(7*param + i)) }

// expected trains in plain Go, and returns the weights that a rank ends with.
func (tr *trial) expected(rank int) [][]float64 {
	var weights, first, second [][]float64
	for p, size := range tr.sizes {
		weights, first, second = append(weights, make([]float64, size)), append(first, make([]float64, size)), append(second, make([]float64, size))
		for i := range size {
			weights[p][i] = firstWeight(p, i)
		}
	}
	table := len(tr.sizes) - 1
	for step := range steps {
		if step == poisonedStep {
			continue
		}
		gradients, touched := tr.gradients(rank, step, weights)
		squares := 0.0
		for p, gradient := range gradients {
			for _, g := range gradient {
				if p != tr.ignored {
					squares += g * g
				}
			}
		}
		for p, gradient := range gradients {
			r, scale := rule, 1.0
			r.Step = int64(step + 1)
			if tr.config.ClipNorm > 0 && p != tr.ignored {
				scale = min(1, tr.config.ClipNorm/(math.Sqrt(squares)+1e-6))
			}
			if p == table && tr.lazy {
				r = r.ForRows()
			}
			for i, g := range gradient {
				if p == table && tr.lazy && !touched[i/tableWidth] || p == tr.ignored && tr.batchOf(rank, step, 0).idle {
					continue
				}
				weights[p][i], first[p][i], second[p][i] = r.Apply(weights[p][i], scale*g, first[p][i], second[p][i])
			}
		}
	}
	return weights
}

// gradients returns a step's means over the ranks, but a rank's own for the ignored parameter.
func (tr *trial) gradients(rank, step int, weights [][]float64) (gradients [][]float64, touched [tableRows]bool) {
	for _, size := range tr.sizes {
		gradients = append(gradients, make([]float64, size))
	}
	table, world := len(tr.sizes)-1, float64(len(tr.hosts))
	for other := range tr.hosts {
		for run := range runs {
			b := tr.batchOf(other, step, run)
			if b.idle {
				continue
			}
			for p := range table {
				share := 1 / world
				if p == tr.absent || p == tr.ignored && other != rank {
					continue
				} else if p == tr.ignored {
					share = 1
				}
				for i, w := range weights[p] {
					gradients[p][i] += share * w * b.x
				}
			}
			for i, term := range b.terms {
				row := int(b.rows[i/tableWidth])
				gradients[table][row*tableWidth+i%tableWidth] += term / world
				touched[row] = true
			}
		}
	}
	return gradients, touched
}

func (tr *trial) layOut(rank int) *Layout {
	config, subgraphs := tr.config, [][]*Param{nil}
	config.Scopes = tr.scopes(rank)
	var params []*Param
	for i, size := range tr.sizes {
		p := newParam(fmt.Sprint("p", i), size)
		params, p.Ignored = append(params, p), i == tr.ignored
		if tr.cuts>>i&1 == 1 {
			subgraphs = append(subgraphs, nil)
		}
		if !p.Ignored {
			subgraphs[len(subgraphs)-1] = append(subgraphs[len(subgraphs)-1], p)
		}
	}
	table := params[len(params)-1]
	table.Width, table.Lazy = tableWidth, tr.lazy
	if tr.byRows {
		table.Lookups = 1
	}
	l := NewLayout(config, params, subgraphs, tr.piece)
	l.Deferred = min(tr.deferred, len(l.Buckets))
	return l
}

// train runs every step on one rank, with a program of its own for each batch's size.
func (tr *trial) train(p *process, l *Layout) {
	x := ir.NewPort("x", prim.Float64, 1).Buffer
	for step := range steps {
		for run := range runs {
			b := tr.batchOf(p.rank, step, run)
			terms, rows := ir.NewPort("terms", prim.Float64, len(b.terms)).Buffer, ir.NewPort("rows", prim.Int64, len(b.rows)).Buffer
			base := program.Program{lookup(l.Params[len(l.Params)-1], terms, rows)}
			for i, param := range slices.Backward(l.Params[:len(l.Params)-1]) {
				if i != tr.absent {
					base = append(base, backward(param, x))
				}
			}
			distributed, err := l.Train(base, Options{})
			if err != nil {
				p.Error(err)
			}
			p.floats(x)[0] = b.x
			copy(p.floats(terms), b.terms)
			copy(prim.As[int64](p.memory(rows)), b.rows)
			copy(p.floats(l.Weighting), []float64{1, 1, 1, 1, map[bool]float64{false: 1, true: math.NaN()}[b.idle]})
			args := program.Step{Accumulate: run > 0, Rule: rule}
			args.Rule.Step = int64(step + 1)
			p.run(distributed.Program, args, run == runs-1, b.idle)
		}
		if failed := math.IsNaN(p.floats(l.Verdict)[VerdictScale]); failed != (step == poisonedStep) {
			p.Errorf("step %d failed on rank %d: %t", step, p.rank, failed)
		}
	}
}

// Every mix of rewrites must train as a few loops in Go do, through a NaN, with
// accumulation and idle ranks, and with batches that differ between ranks and steps.
func TestRandomJobsTrainLikePlainLoops(t *testing.T) {
	random := rand.New(rand.NewPCG(15, 1))
	for number := range 150 {
		tr := randomTrial(random)
		tr.each(t, func(p *process) {
			l := tr.layOut(p.rank)
			visit := func(each func(param, i int, weight *float64)) {
				for number, param := range l.Params {
					held, _, _ := l.Runs(l.Weights, param)
					for _, run := range held {
						for i := range run.Len {
							each(number, run.Start+i, &p.floats(l.Weights)[run.At+i])
						}
					}
				}
			}
			visit(func(param, i int, weight *float64) { *weight = firstWeight(param, i) })
			tr.train(p, l)
			want, wrong := tr.expected(p.rank), 0
			visit(func(param, i int, weight *float64) {
				if !(math.Abs(*weight-want[param][i]) < 1e-9) {
					wrong++
				}
			})
			if wrong > 0 {
				p.Errorf("rank %d has %d wrong weights", p.rank, wrong)
			}
		})
		if t.Failed() {
			t.Fatalf("in trial %d: %+v", number, tr)
		}
	}
}

// Checkpoints rely on the ranks of one scope holding each element of a whole weight once.
func TestRunsCoverEachWeightOnce(t *testing.T) {
	j := &job{hosts: []int{0, 0, 0, 0, 1, 1}, partners: 2}
	for _, hostSizes := range [][]int{nil, {4, 2}} {
		for sharding := range ShardParams + 1 {
			for i, wholeLen := range []int{2 * 30 * 50, 2 * 30 * 50, 700} {
				runsOf := func(rank int) ([]Run, program.Scope, bool) {
					rows, columns := newParam("rows", 30, 50), newParam("columns", 30, 50)
					rows.Divided, columns.Divided, columns.Axis = true, true, 1
					params := []*Param{rows, columns, newParam("whole", 700)}
					config := Config{DType: prim.Float64, Scopes: j.scopes(rank), Resident: true, Moments: 1, Sharding: sharding, HostSizes: hostSizes}
					l := NewLayout(config, params, [][]*Param{params}, 1000)
					return l.Runs(l.MomentBuffers[0], params[i])
				}
				for rank := range j.hosts {
					holders, counts := []int{rank}, make([]int, wholeLen)
					if _, among, spread := runsOf(rank); spread {
						holders = j.members(among, rank)
					}
					for _, holder := range holders {
						held, _, _ := runsOf(holder)
						for _, run := range held {
							for element := range run.Len {
								counts[run.Start+element]++
							}
						}
					}
					if slices.Min(counts) != 1 || slices.Max(counts) != 1 {
						t.Fatalf("hosts %v, sharding %d, parameter %d: its elements are held from %d to %d times",
							hostSizes, sharding, i, slices.Min(counts), slices.Max(counts))
					}
				}
			}
		}
	}
}

func TestATableMayOnlyBeLookedUpInEveryGraph(t *testing.T) {
	table := newParam("table", tableRows, tableWidth)
	table.Width, table.Lookups = tableWidth, 1
	config := Config{DType: prim.Float64, Wire: prim.Float64, Scopes: (&job{hosts: []int{0}, partners: 1}).scopes(0), Optimizer: true}
	_, err := NewLayout(config, []*Param{table}, [][]*Param{{table}}, 0).Train(program.Program{backward(table, ir.NewPort("x", prim.Float64, 1).Buffer)}, Options{})
	if err == nil || !strings.Contains(err.Error(), `only looks up rows of "table"`) {
		t.Errorf("got the error %v", err)
	}
}
