package distribute

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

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
