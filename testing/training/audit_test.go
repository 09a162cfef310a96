package training

import (
	"bytes"
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// journal collects a machine's warnings.
type journal struct{ bytes.Buffer }

func (l *journal) option() ddp.Option { return ddp.WithLogger(zerolog.New(l).Level(zerolog.WarnLevel)) }

func (j *job) wantWarnings(l *journal, count int, mention string) {
	j.Helper()
	if strings.Count(l.String(), "\n") != count || strings.Count(l.String(), mention) < count {
		j.Errorf("%swant %d warnings that mention %q, got %q", j.label, count, mention, l)
	}
}

// firstError makes steps on the given samples, and returns the first error.
func (tr *trainer) firstError(count int, samples func(step int) []int) error {
	for step := range count {
		tr.ok(tr.feed(samples(step)))
		if err := tr.vm.RunAll(); err != nil {
			return err
		}
		tr.ok(tr.update())
	}
	return nil
}

// widened adds two matrices that tensor parallelism can divide.
func widened(m *model, h *G.Node) *G.Node {
	up := must(G.Tanh(must(G.Mul(h, m.param("up", h.Shape()[1], 8)))))
	return must(G.Mul(up, m.param("down", 8, h.Shape()[1])))
}

func (m *model) tensorParallel() ddp.Option {
	return ddp.WithTensorParallel(2, G.Nodes{m.named("up")}, G.Nodes{m.named("down")})
}

var holdings = map[string]variant{
	"own optimizer":   {},
	"in the plan":     {inPlan: true},
	"sharded state":   {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}},
	"sharded weights": {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
}

func TestRanksThatDriftApartAreStopped(t *testing.T) {
	dir := ddptest.TempDir(t)
	all := checks{
		"a frozen weight":    driftingFrozenWeight,
		"running statistics": driftingStatistics,
		"partners' batches":  partnersFedDifferently,
		"seeds":              differentSeeds,
		"crossed machines":   crossedMachines,
	}
	for name, v := range holdings {
		all["one bit, "+name] = func(j *job) { driftByOneBit(j, v, filepath.Join(dir, name+".safetensors")) }
		all["one step's rate, "+name] = func(j *job) { driftByOneRate(j, v) }
	}
	onRanks(t, 2, allreduce.Auto, all)
}

// The change comes just after a check, so the next one is as far off as it can be.
func driftByOneBit(j *job, v variant, path string) {
	tr := j.startVariant(design{batch: 2}.build(), j.momentum(), v)
	tr.train(0, 8)
	j.ok(checkpoint.Save(path, checkpoint.Run{Machine: tr.vm}, nil))
	if j.rank == 1 {
		element := &tr.named("middle.w").Value().Data().([]float64)[100]
		*element = math.Float64frombits(math.Float64bits(*element) ^ 1<<20)
	}
	j.about("saving").wantError(checkpoint.Save(path, checkpoint.Run{Machine: tr.vm}, nil), "middle.w", "rank 1")
	j.wantError(tr.firstError(100, tr.share), "replicas differ", "rank 1")
	j.about("the next step").wantError(tr.vm.RunAll(), "replicas differ")

	_, err := checkpoint.Load(path, checkpoint.Run{Machine: tr.vm})
	j.ok(err)
	j.about("after a load").ok(tr.firstError(3, tr.share))
}

func driftByOneRate(j *job, v variant) {
	o := j.momentum()
	tr := j.startVariant(design{batch: 2}.build(), o, v)
	j.ok(tr.firstError(10, tr.share))
	j.ok(o.SetLearningRate(0.03 / float64(1+j.rank)))
	j.ok(tr.firstError(1, tr.share))
	j.ok(o.SetLearningRate(0.03))
	j.wantError(tr.firstError(99, tr.share), "replicas differ", map[bool]string{true: "optimizer", false: "first.w"}[v.inPlan])
}

func driftingFrozenWeight(j *job) {
	m := design{batch: 2, hidden: frozenLayer}.build()
	tr := j.startModel(m, ddp.WithFrozen(m.Frozen...)).with(j.momentum())
	m.Frozen[0].Value().Data().([]float64)[3] += float64(j.rank)
	j.wantError(tr.firstError(2, tr.share), `"frozen"`)
}

func driftingStatistics(j *job) {
	tr := j.start(design{batch: 4, norm: true}).with(j.momentum())
	j.ok(tr.Norms[0].SetTraining(false))
	mean, _ := tr.Norms[0].Stats()
	mean.Data().([]float64)[0] = float64(j.rank)
	j.wantError(tr.firstError(2, tr.share), "running_mean")
}

func partnersFedDifferently(j *job) {
	for _, odd := range []int{-1, 20} {
		m := design{batch: 2, hidden: widened}.build()
		var log journal
		tr := j.startModel(m, ddp.WithOptimizer(j.momentum()), m.tensorParallel(), log.option())
		err := tr.firstError(120, func(step int) []int {
			if step == odd {
				return span(1000*j.rank, 2)
			}
			return span(2*step, 2)
		})
		if odd < 0 {
			j.ok(err)
			j.wantWarnings(&log, 0, "")
		} else {
			j.wantError(err, "partners", `"x"`)
		}
	}
}

func differentSeeds(j *job) {
	m := design{batch: 2, dropout: true}.build()
	_, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithSeed(uint64(j.rank)))
	j.wantError(err, "seed 1")
}

func crossedMachines(j *job) {
	group, err := joinAgain(j, allreduce.Auto)
	j.ok(err)
	defer group.Close()
	var machines []*ddp.Machine
	for range 2 {
		m := design{batch: 2}.build()
		vm, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithGroup(group), smallBuckets)
		j.ok(err)
		defer vm.Close()
		machines = append(machines, vm)
	}
	j.wantError(machines[j.rank].RunAll(), "machine")
}

func TestInputsAreToldFromWeights(t *testing.T) {
	dir := ddptest.TempDir(t)
	onRanks(t, 2, allreduce.Auto, checks{
		"an unlisted weight":        unlistedWeight,
		"an unlisted weight, saved": func(j *job) { unlistedWeightIsSaved(j, filepath.Join(dir, "run.safetensors")) },
		"data that is bound once":   dataBoundOnce,
		"labels that do not change": steadyLabels,
		"the same batches":          sameBatches,
	})
}

func unlistedWeight(j *job) {
	d := design{batch: 2, hidden: frozenLayer, seed: uint64(j.rank)}
	tr := j.start(d).with(j.momentum())
	j.wantError(tr.firstError(10, tr.share), `"frozen"`, "WithFrozen", "WithData")

	m := d.build()
	own := zoo.Floats(m.Frozen[0].Value())
	tr = j.startModel(m, ddp.WithData(m.Frozen...)).with(j.momentum())
	j.about("declared").ok(tr.firstError(110, tr.share))
	j.wantSame(tensors{"frozen": zoo.Floats(m.Frozen[0].Value())}, tensors{"frozen": own})
}

func unlistedWeightIsSaved(j *job, path string) {
	tr := j.start(design{batch: 2, hidden: frozenLayer}).with(j.momentum())
	want := tr.train(0, 3)
	j.ok(checkpoint.Save(path, checkpoint.Run{Machine: tr.vm, Solvers: []G.Solver{tr.solver}}, nil))
	again := j.start(design{batch: 2, hidden: frozenLayer, seed: uint64(1 + j.rank)}).with(j.momentum())
	_, err := checkpoint.Load(path, checkpoint.Run{Machine: again.vm, Solvers: []G.Solver{again.solver}})
	j.ok(err)
	j.wantSame(again.weights(), want)
	j.ok(again.firstError(10, again.share))
}

// Only a scalar changes, as a temperature that is annealed would.
func dataBoundOnce(j *job) {
	var log journal
	var temperature *G.Node
	tr := j.start(design{batch: 2, hidden: func(m *model, h *G.Node) *G.Node {
		temperature = G.NewScalar(m.Graph, tensor.Float64, G.WithName("temperature"))
		return must(G.Mul(h, temperature))
	}}, log.option()).with(j.momentum())
	j.ok(tr.feed(tr.share(0)))
	for step := range 110 {
		j.ok(G.Let(temperature, 1/float64(1+step)))
		tr.spin(1)
	}
	j.wantWarnings(&log, 0, "")
}

// Each rank has samples of one class, so its labels are fed anew but never change.
func steadyLabels(j *job) {
	var mine []int
	for index := 0; len(mine) < 24; index++ {
		if _, label := sample(index); label == j.rank {
			mine = append(mine, index)
		}
	}
	tr := j.start(design{batch: 2}).with(j.momentum())
	j.ok(tr.firstError(12, func(step int) []int { return mine[2*step:][:2] }))
}

func sameBatches(j *job) {
	var alike, dealt journal
	tr := j.start(design{batch: 2}, alike.option()).with(j.momentum())
	j.ok(tr.firstError(110, func(step int) []int { return span(2*step, 2) }))
	j.wantWarnings(&alike, 1-j.rank, "same batches")

	tr = j.start(design{batch: 2}, dealt.option()).with(j.momentum())
	j.ok(tr.firstError(110, tr.share))
	j.wantWarnings(&dealt, 0, "")
}
