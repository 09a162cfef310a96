package training

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// feature is an option, or something that happens during a run.
type feature struct {
	name   string
	option func(m *model) ddp.Option
	// planned features need the optimizer in the plan.
	planned bool
	// changes marks what alters the result, so that the plain run must have it too.
	changes bool
}

func always(option ddp.Option) func(*model) ddp.Option {
	return func(*model) ddp.Option { return option }
}

var sweptFeatures = []feature{
	{name: "in the plan", planned: true},
	{name: "sharded state", option: always(ddp.WithSharding(ddp.ShardOptimizer)), planned: true},
	{name: "sharded weights", option: always(ddp.WithSharding(ddp.ShardParams)), planned: true},
	{name: "tensor parallel", option: (*model).tensorParallel, planned: true},
	{name: "small buckets", option: always(smallBuckets)},
	{name: "prefix buckets", option: always(ddp.WithBuckets([]string{"first", "head"}))},
	{name: "no overlap", option: always(ddp.WithoutOverlap())},
	{name: "memory budget", option: always(ddp.WithMemoryBudget(1))},
	{name: "threads", option: always(ddp.WithThreads(2))},
	{name: "clipping", option: always(ddp.WithClipNorm(0.3)), changes: true},
	{name: "frozen", option: func(m *model) ddp.Option { return ddp.WithFrozen(m.Frozen...) }},
	{name: "ignored", option: func(m *model) ddp.Option { return ddp.WithIgnored(m.named("middle.w")) }, changes: true},
	{name: "bf16", option: always(ddp.WithCompression(ddp.BFloat16)), changes: true},
	{name: "PowerSGD", option: always(ddp.WithPowerSGD(2, 1)), changes: true},
	{name: "BatchNorm", changes: true},
	{name: "synced BatchNorm", option: always(ddp.WithSyncBatchNorm()), changes: true},
	{name: "dropout", changes: true},
	{name: "accumulation", changes: true},
	{name: "idle ranks", option: always(ddp.WithUnevenData()), changes: true},
	{name: "evaluations"},
	{name: "two graphs"},
	{name: "a NaN"},
	{name: "a resume"},
}

type combination []feature

func (c combination) has(name string) bool {
	return slices.ContainsFunc(c, func(f feature) bool { return f.name == name })
}

func (c combination) String() string {
	var names []string
	for _, f := range c {
		names = append(names, f.name)
	}
	return strings.Join(names, " + ")
}

// lacksTwin reports what no plain run can match. Partners share their random
// numbers, their rounding and their samples; a skipped batch uses random numbers
// up; and sharded weights round every run of a window, not their sum.
func (c combination) lacksTwin() bool {
	return c.has("tensor parallel") && (c.has("dropout") || c.has("bf16") || c.has("synced BatchNorm")) ||
		c.has("dropout") && c.has("a NaN") ||
		c.has("sharded weights") && c.has("bf16") && c.has("accumulation")
}

// combinations returns every pair, and a seeded choice of triples.
func combinations(triples int) (all []combination) {
	for i, a := range sweptFeatures {
		for _, b := range sweptFeatures[:i] {
			all = append(all, combination{b, a})
		}
	}
	random := rand.New(rand.NewPCG(14, 1))
	for range triples {
		picked := random.Perm(len(sweptFeatures))
		all = append(all, combination{sweptFeatures[picked[0]], sweptFeatures[picked[1]], sweptFeatures[picked[2]]})
	}
	return slices.DeleteFunc(all, combination.lacksTwin)
}

// Each combination must be refused by name, or end with the weights of a run
// that has only those of its features that are meant to change the result.
func TestCombinationsMatchPlainTraining(t *testing.T) {
	all := combinations(100)
	if os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
		all = combinations(120)
	} else {
		rand.New(rand.NewPCG(14, 2)).Shuffle(len(all), func(a, b int) { all[a], all[b] = all[b], all[a] })
		all = all[:60]
	}
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	refusal := regexp.MustCompile("cannot be combined|contradict each other")
	onRanks(t, 4, allreduce.Auto, checks{"sweep": func(j *job) {
		plain, refused := map[string]tensors{}, 0
		for _, c := range all {
			j := j.about(c.String())
			partners := map[bool]int{false: 1, true: 2}[c.has("tensor parallel")]
			got, err := j.sweep(c, partners, path)
			if err != nil && refusal.MatchString(err.Error()) {
				refused++
				continue
			}
			j.ok(err)
			twin := slices.DeleteFunc(slices.Clone(c), func(f feature) bool { return !f.changes })
			key := fmt.Sprint(twin, partners)
			if plain[key] == nil {
				plain[key], err = j.sweep(twin, partners, path)
				j.ok(err)
			}
			j.wantClose(got, plain[key], 1e-9)
		}
		if refused > len(all)/5 {
			j.Errorf("%d of %d combinations were refused", refused, len(all))
		}
	}})
}

// startSwept draws weights from the seed, so that a resumed run can start from others.
func (j *job) startSwept(c combination, seed uint64) (*trainer, *optim.Optimizer, error) {
	m := design{
		batch: 4, seed: seed, norm: c.has("BatchNorm") || c.has("synced BatchNorm"), dropout: c.has("dropout"),
		hidden: func(m *model, h *G.Node) *G.Node { return frozenLayer(m, widened(m, h)) },
	}.build()
	o := j.adam()
	tr := &trainer{job: j, model: m, listed: G.NodesToValueGrads(m.Params), solver: o}
	opts := []ddp.Option{ddp.WithLoss(m.Loss)}
	for _, f := range c {
		if f.option != nil {
			opts = append(opts, f.option(m))
		}
	}
	if slices.ContainsFunc(c, func(f feature) bool { return f.planned }) {
		opts = append(opts, ddp.WithOptimizer(o))
	}
	var err error
	tr.vm, err = ddp.NewMachine(m.Graph, m.Params, opts...)
	return tr, o, err
}

// sweep trains for two epochs of three steps, in which each run of partners ranks is fed alike.
func (j *job) sweep(c combination, partners int, path string) (tensors, error) {
	tr, o, err := j.startSwept(c, 0)
	if err != nil {
		return nil, err
	}
	replica := j.rank / partners
	samples := func(step, part int) []int { return span(1000*step+100*part+10*replica, tr.batch) }
	for epoch := range 2 {
		steps := 3
		if c.has("idle ranks") && replica == epoch {
			steps = 1
		}
		for step := 3 * epoch; step < 3*epoch+steps; step++ {
			if c.has("a NaN") && step%3 == 0 {
				tr.skipPoisoned(samples(step, 3), replica == 1)
			}
			if c.has("accumulation") {
				tr.do(tr.vm.Accumulate, samples(step, 1))
			}
			if c.has("evaluations") {
				tr.do(tr.vm.Evaluate, samples(step, 2))
			}
			if c.has("two graphs") && (step+replica)%2 == 1 {
				tr.addGraph(tr.batch).stepOnce(tr, samples(step, 0))
			} else {
				tr.step(samples(step, 0))
			}
		}
		if c.has("idle ranks") {
			j.ok(tr.vm.Join(tr.update))
		}
		if c.has("a resume") && epoch == 0 {
			j.ok(checkpoint.Save(path, checkpoint.Run{Machine: tr.vm, Optimizer: o}, nil))
			j.ok(tr.vm.Close())
			tr, o, err = j.startSwept(c, 1)
			j.ok(err)
			_, err = checkpoint.Load(path, checkpoint.Run{Machine: tr.vm, Optimizer: o})
			j.ok(err)
		}
	}
	return tr.weights(), errors.Join(tr.vm.CheckReplicas(), tr.vm.Close())
}

// skipPoisoned makes a step that must fail, since some ranks' batches hold a NaN.
func (tr *trainer) skipPoisoned(samples []int, poisoned bool) {
	tr.ok(tr.feed(samples))
	if poisoned {
		tr.x.Value().Data().([]float64)[1] = math.NaN()
	}
	if err := tr.vm.RunAll(); !errors.As(err, new(*ddp.NonFiniteError)) {
		tr.Fatalf("%sgot the error %v, want a NonFiniteError", tr.label, err)
	}
}
