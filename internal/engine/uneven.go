package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

var errEven = errors.New("SetWeight and Join need the option WithUnevenData on every rank")

// SetWeight says how many samples this rank's next runs stand for.
func (m *Machine) SetWeight(samples float64) error {
	switch {
	case m.err != nil:
		return m.named(m.err)
	case m.uneven == nil:
		return m.named(errEven)
	case !(samples >= 0) || math.IsInf(samples, 0):
		return m.named(fmt.Errorf("the weight is %v, and must be finite and not negative", samples))
	}
	m.uneven.weight = samples
	return nil
}

// Join takes part in the other ranks' runs until none has data left.
func (m *Machine) Join(afterStep func() error) error {
	for {
		var doing Activity
		err := m.do(func() (err error) {
			doing, err = m.follow()
			return err
		})
		if err == nil && doing == Synchronising && afterStep != nil {
			err = m.stepIdly(afterStep)
		}
		if err != nil || doing == joining {
			return err
		}
	}
}

// stepIdly lets a joined rank step its solver, but keeps that from moving, by
// momentum or decay, the rank's own parameters, for which it has had no data.
func (m *Machine) stepIdly(afterStep func() error) error {
	var own []*importer.Leaf
	if m.config.Optimizer == nil && !m.uneven.active {
		own = slices.DeleteFunc(slices.Clone(m.planning.Model.Params), func(leaf *importer.Leaf) bool { return !leaf.Ignored })
	}
	kept := newStatistics(own)
	kept.keep()
	defer kept.restore()
	return afterStep()
}

// follow makes one idle run beside the other ranks, unless all have joined.
func (m *Machine) follow() (Activity, error) {
	if m.uneven == nil {
		return joining, errEven
	}
	doing, err := m.uneven.rollCall(joining, m.uneven.window, m.progress.accumulated, &m.progress)
	if err != nil || doing == joining {
		return doing, err
	}
	v, err := m.prepare(doing, true)
	if err == nil {
		err = m.uneven.weigh(doing, 0, m.progress.accumulated)
	}
	if err != nil {
		return doing, midstream(err)
	}
	return doing, m.execute(v, doing, true)
}

// uneven weights the ranks' gradients, from a roll call before each run that needs the other ranks.
type uneven struct {
	executor *exec.Executor
	world    *comm.Comm
	planning *Planning
	weight   float64
	// window sums this rank's weights since the last averaging.
	window float64
	table  *agree.Table
	// active says whether this rank had any data for the latest averaging.
	active bool
	// seed and weighting are the memory of numbers that programs read.
	seed, weighting []byte
	rescale         *exec.Executable
	rescaleArgs     program.Step
}

// The columns of the roll call.
const (
	columnActivity = iota
	columnWindow
	columnRuns
	columnDraws
	columnCount
)

func newUneven(executor *exec.Executor, world *comm.Comm, p *Planning) *uneven {
	return &uneven{
		executor: executor, world: world, planning: p, weight: 1, table: agree.NewTable(world, "the roll call before a step", columnCount),
		seed: make([]byte, p.DType.Size()), weighting: make([]byte, p.Layout.Weighting.Bytes()),
	}
}

func (u *uneven) set(buffer *program.Buffer, memory []byte, numbers ...float64) error {
	for i, number := range numbers {
		buffer.DType.Set(memory, i, number)
	}
	return u.executor.Bind(buffer, memory)
}

// announce comes before a run that the user asked for.
func (u *uneven) announce(doing Activity, collective bool, at *progress) error {
	window, runs := u.window, at.accumulated
	if doing != Evaluating {
		window, runs = window+u.weight, runs+1
	}
	if doing == Synchronising || collective {
		if _, err := u.rollCall(doing, window, runs, at); err != nil {
			return err
		}
	}
	u.window = window
	return u.weigh(doing, u.weight, at.accumulated)
}

// rollCall returns what the ranks that still have data are about to do.
func (u *uneven) rollCall(doing Activity, window float64, runs int, at *progress) (Activity, error) {
	if err := u.table.Exchange(float64(doing), window, float64(runs), float64(at.Draws)); err != nil {
		return joining, midstream(err)
	}
	common, leader := joining, 0
	for rank := range u.world.WorldSize() {
		theirs := Activity(u.table.Row(rank)[columnActivity])
		if theirs == joining {
			continue
		}
		if common != joining && theirs != common {
			return joining, fmt.Errorf("rank %d is in %v while rank %d is in %v", leader, common, rank, theirs)
		}
		common, leader = theirs, rank
		// A joined rank misses runs that only accumulate; its generator catches up.
		if doing == joining {
			at.Draws = max(at.Draws, uint64(u.table.Row(rank)[columnDraws]))
		}
	}
	return common, nil
}

// weigh sets the scalars of the coming run. The accumulated runs before it
// entered with their raw weights, since the total is known only now.
func (u *uneven) weigh(doing Activity, weight float64, accumulated int) error {
	lossWeight := u.planning.Model.Weight.Buffer
	switch doing {
	case Evaluating:
		return nil
	case Accumulating:
		return u.set(lossWeight, u.seed, weight)
	}
	var total, runs, active float64
	for rank := range u.world.WorldSize() {
		row := u.table.Row(rank)
		total, runs = total+row[columnWindow], max(runs, row[columnRuns])
		if row[columnWindow] > 0 {
			active++
		}
	}
	world, layout := float64(u.world.WorldSize()), u.planning.Layout
	total = cmp.Or(total, 1)
	numbers := [distribute.WeightingCount]float64{
		distribute.WeightingEarlier: runs * world / total, distribute.WeightingOwn: 1, distribute.WeightingKept: 1, distribute.WeightingActive: math.NaN(),
	}
	u.active = u.window > 0
	if u.active || active == 0 {
		numbers[distribute.WeightingShare] = world / cmp.Or(active, world)
	}
	if u.active {
		numbers[distribute.WeightingActive], numbers[distribute.WeightingOwn] = 1, total/(world*u.window)
	}
	if accumulated == 0 {
		numbers[distribute.WeightingKept] /= numbers[distribute.WeightingOwn]
	}
	u.window = 0
	err := cmp.Or(u.set(lossWeight, u.seed, weight*runs*world/total), u.set(layout.Weighting, u.weighting, numbers[:]...))
	if err != nil || accumulated == 0 {
		return midstream(err)
	}
	if u.rescale == nil {
		u.rescale, err = u.executor.Load(layout.Rescale(), false)
		if err != nil {
			return midstream(err)
		}
	}
	return midstream(u.rescale.Run(&u.rescaleArgs, exec.Kind{}, nil))
}
