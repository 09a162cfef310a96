package distribute

import (
	"fmt"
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
