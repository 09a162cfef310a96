package ddp_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
	G "gorgonia.org/gorgonia"
)

type division struct {
	name          string
	build         func(zoo.Config) *zoo.Model
	columns, rows []string
	opts          []ddp.Option
}

// unfusedGPT gives the mask a gradient, so that attention stays a chain of batched products.
func unfusedGPT(c zoo.Config) *zoo.Model {
	m := zoo.GPT(c)
	m.Params = append(m.Params, m.Frozen...)
	return m
}

var (
	attentionColumns = []string{".q.w", ".k.w", ".v.w", ".up.w"}
	attentionRows    = []string{".o.w", ".down.w"}
	divisions        = []division{
		{"mlp", zoo.MLP, []string{"l0.w"}, []string{"l1.w"}, nil},
		{"mlp unpipelined", zoo.MLP, []string{"l0.w"}, []string{"l1.w"}, []ddp.Option{ddp.WithoutOverlap()}},
		{"columns only", zoo.MLP, []string{"l0.w", "l1.w"}, nil, nil},
		{"rows only", zoo.MLP, nil, []string{"l1.w", "head.w"}, []ddp.Option{ddp.WithBucketCap(512)}},
		{"gpt clipped", zoo.GPT, attentionColumns, attentionRows, []ddp.Option{ddp.WithClipNorm(0.5)}},
		{"gpt with its tied table", zoo.GPT, []string{"emb"}, nil, nil},
		{"gpt unfused", unfusedGPT, attentionColumns, attentionRows, nil},
		{"lstm", zoo.LSTM, nil, []string{"head.w"}, nil},
	}
)

func TestTensorParallelFollowsDataParallel(t *testing.T) {
	for _, c := range []struct{ world, size int }{{2, 2}, {3, 3}, {4, 4}, {4, 2}} {
		t.Run(fmt.Sprint(c.world/c.size, "x", c.size), func(t *testing.T) {
			ddptest.Run(t, c.world, func(t *testing.T, group *allreduce.Group) {
				for _, d := range divisions {
					t.Run(d.name, func(t *testing.T) {
						plain, divided := d.build(sized(group.Rank()/c.size)), d.build(sized(group.Rank()/c.size))
						option := ddp.WithTensorParallel(c.size, withSuffix(divided, d.columns...), withSuffix(divided, d.rows...))
						plainVM := machine(t, plain, append(slices.Clip(d.opts), ddp.WithOptimizer(momentum(t)))...)
						dividedVM := machine(t, divided, append(slices.Clip(d.opts), ddp.WithOptimizer(momentum(t)), option)...)
						for _, vm := range []*ddp.Machine{plainVM, dividedVM} {
							ok(t, vm.Accumulate())
							train(t, vm, 50)
							ok(t, vm.Evaluate())
							ok(t, vm.CheckReplicas())
						}
						wantClose(t, append(divided.Params, divided.Loss), append(plain.Params, plain.Loss), 1e-9)
					})
				}
			})
		})
	}
}

func TestTensorParallelCheckpointLoadsUndivided(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		path := filepath.Join(t.TempDir(), "step.safetensors")
		plain, divided := zoo.MLP(sized(0)), zoo.MLP(sized(0))
		plainRun, dividedRun := checkpoint.Run{Optimizer: momentum(t)}, checkpoint.Run{Optimizer: momentum(t)}
		plainRun.Machine = machine(t, plain, ddp.WithOptimizer(plainRun.Optimizer))
		dividedRun.Machine = machine(t, divided, ddp.WithOptimizer(dividedRun.Optimizer),
			ddp.WithTensorParallel(2, withSuffix(divided, "l0.w"), withSuffix(divided, "l1.w")))
		for _, runs := range [][2]checkpoint.Run{{dividedRun, plainRun}, {plainRun, dividedRun}} {
			train(t, runs[0].Machine, 3)
			ok(t, checkpoint.Save(path, runs[0], nil))
			_, err := checkpoint.Load(path, runs[1])
			ok(t, err)
			train(t, plainRun.Machine, 3)
			train(t, dividedRun.Machine, 3)
			wantClose(t, divided.Params, plain.Params, 1e-12)
		}
	})
}

// Between the start of the first piece and the last product, the link and the
// core must both be at work.
func TestTensorParallelProductsArePipelined(t *testing.T) {
	for serial, want := range map[bool]bool{false: true, true: false} {
		config := sized(0)
		config.Batch, config.Width = 256, 128
		m := zoo.MLP(config)
		opts := []ddp.Option{ddp.WithLoss(m.Loss), ddp.WithOptimizer(momentum(t)), ddp.WithTensorParallel(2, withSuffix(m, "l0.w"), withSuffix(m, "l1.w"))}
		if serial {
			opts = append(opts, ddp.WithoutOverlap())
		}
		plan, err := ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: 2, BitsPerSecond: 1e6}, opts...)
		ok(t, err)
		first := plan.Timeline[slices.IndexFunc(plan.Timeline, func(s ddp.Span) bool { return strings.HasPrefix(s.Name, "reduce-scatter") })]
		overlaps := slices.ContainsFunc(plan.Timeline, func(s ddp.Span) bool {
			return s.Name == "forward" && s.End > first.Start && s.Start < first.End
		})
		if overlaps != want {
			t.Errorf("without overlap %t: a product runs beside the first reduce-scatter: %t", serial, overlaps)
		}
	}
}

func TestTensorParallelRefusalsNameTheWeight(t *testing.T) {
	for want, divide := range map[string]func(m *zoo.Model) ddp.Option{
		`"b0.q.w" has the shape (24, 24)`:   func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(5, withSuffix(m, "b0.q.w"), nil) },
		`"pos" has the shape`:               func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(2, withSuffix(m, "pos"), nil) },
		`"b0.q.b" is used by a`:             func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(2, withSuffix(m, "b0.q.b"), nil) },
		`"b0.o.w" has 10 rows`:              func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(4, nil, withSuffix(m, "b0.o.w")) },
		`"mask" is not among the parameter`: func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(2, m.Frozen, nil) },
		"do not divide into groups of 3":    func(m *zoo.Model) ddp.Option { return ddp.WithTensorParallel(3, withSuffix(m, "q.w"), nil) },
		`"b0.q.w" is named twice`: func(m *zoo.Model) ddp.Option {
			return ddp.WithTensorParallel(2, withSuffix(m, "b0.q.w"), G.Nodes{withSuffix(m, "b0.q.w")[0]})
		},
	} {
		config := sized(0)
		config.Batch = 5
		m := zoo.GPT(config)
		_, err := ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: 20, BitsPerSecond: 1e9}, ddp.WithLoss(m.Loss), ddp.WithOptimizer(momentum(t)), divide(m))
		wantError(t, err, want)
	}
}
