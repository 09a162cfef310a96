package ddp

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

var errEven = errors.New("SetWeight and Join need the option WithUnevenData on every rank")

// SetWeight says how many samples this rank's next runs stand for, until it is
// set again; it starts at 1. The gradient is then the mean over ranks by weight,
// so a padded last batch, masked out of the loss, gives the exact global mean.
// With weight 0 the rank computes nothing and only takes part.
//
// Over K runs of Accumulate and RunAll, the gradient is K times the weighted
// mean over all of them; equal weights thus change nothing.
func (m *Machine) SetWeight(samples float64) error {
	switch {
	case m.uneven == nil:
		return m.named(errEven)
	case !(samples >= 0) || math.IsInf(samples, 0):
		return m.named(fmt.Errorf("the weight is %v, and must be finite and not negative", samples))
	}
	m.uneven.weight = samples
	return nil
}

// Join is for a rank whose data has ended, and every rank must call it in the
// end. It takes part, with weight 0, in the steps of those that still have data,
// and returns when none has. After each step it calls afterStep, if that is not
// nil, which must do what the others do after RunAll: step the solver, as a rule.
func (m *Machine) Join(afterStep func() error) error {
	if m.uneven == nil {
		return m.named(errEven)
	}
	for {
		var doing activity
		err := m.onDevice(func() (err error) {
			doing, err = m.uneven.follow()
			return err
		})
		if err == nil && doing == synchronising && afterStep != nil {
			err = afterStep()
		}
		if err != nil || doing == joining {
			return err
		}
	}
}

// uneven holds a roll call before each step that needs the other ranks.
type uneven struct {
	*Machine
	weight float64
	// window sums this rank's weights since the last averaging.
	window float64
	table  *agree.Table
	// seed, share and factor are the memory of three scalars that programs read.
	seed, share, factor []byte
	rescale             *exec.Executable
}

// The columns of the roll call.
const (
	columnActivity = iota
	columnWindow
	columnRuns
	columnDraws
	columnCount
)

func newUneven(m *Machine) *uneven {
	scalar := func() []byte { return make([]byte, m.planner.DType.Size()) }
	return &uneven{
		Machine: m, weight: 1, table: agree.NewTable(m.world, "the roll call before a step", columnCount),
		seed: scalar(), share: scalar(), factor: scalar(),
	}
}

func (u *uneven) set(buffer *program.Buffer, memory []byte, value float64) error {
	buffer.DType.Set(memory, 0, value)
	return u.executor.Bind(buffer, memory)
}

// announce comes before a run that the user asked for.
func (u *uneven) announce(v *variant, doing activity) error {
	window, runs := u.window, u.accumulated
	if doing != evaluating {
		window, runs = window+u.weight, runs+1
	}
	if doing == accumulating && u.accumulated == 0 && u.config.optimizer == nil && !u.gradients.areZero() {
		return errors.New("the last step's gradients are still there, and would be weighted again; step the solver or zero them before Accumulate")
	}
	if doing == synchronising || v.chatty {
		if _, err := u.call(doing, window, runs); err != nil {
			return err
		}
	}
	u.window = window
	return u.weigh(doing, u.weight)
}

// follow makes one idle run beside the other ranks, unless all have joined.
func (u *uneven) follow() (activity, error) {
	doing, err := u.call(joining, u.window, u.accumulated)
	if err != nil || doing == joining {
		return doing, err
	}
	v, err := u.variant(doing == evaluating)
	if err == nil {
		err = u.prepare(v, doing, true)
	}
	if err == nil {
		err = u.weigh(doing, 0)
	}
	if err != nil {
		return doing, u.fail(err)
	}
	return doing, u.execute(v, doing, true)
}

// call returns what the ranks that still have data are about to do.
func (u *uneven) call(doing activity, window float64, runs int) (activity, error) {
	if err := u.table.Exchange(float64(doing), window, float64(runs), float64(u.position.Draws)); err != nil {
		return joining, u.fail(err)
	}
	common, leader := joining, 0
	for rank := range u.WorldSize() {
		theirs := activity(u.table.Row(rank)[columnActivity])
		if theirs == joining {
			continue
		}
		if common != joining && theirs != common {
			return joining, fmt.Errorf("rank %d is in %v while rank %d is in %v", leader, common, rank, theirs)
		}
		common, leader = theirs, rank
		// A joined rank misses runs that only accumulate; its generator catches up.
		if doing == joining {
			u.position.Draws = max(u.position.Draws, uint64(u.table.Row(rank)[columnDraws]))
		}
	}
	return common, nil
}

// weigh sets the scalars of the coming run. Earlier runs of a window entered
// with their raw weights, since the total is known only now.
func (u *uneven) weigh(doing activity, weight float64) error {
	switch doing {
	case evaluating:
		return nil
	case accumulating:
		return u.set(u.planner.Model.Weight.Buffer, u.seed, weight)
	}
	var total, runs, active float64
	for rank := range u.WorldSize() {
		row := u.table.Row(rank)
		total, runs = total+row[columnWindow], max(runs, row[columnRuns])
		if row[columnWindow] > 0 {
			active++
		}
	}
	world, layout := float64(u.WorldSize()), u.planner.Layout
	share := 0.0
	if u.window > 0 || active == 0 {
		share = world / cmp.Or(active, world)
	}
	u.window, total = 0, cmp.Or(total, 1)
	err := cmp.Or(u.set(u.planner.Model.Weight.Buffer, u.seed, weight*runs*world/total), u.set(layout.Share, u.share, share))
	if err != nil || u.accumulated == 0 {
		return u.fail(err)
	}
	if u.rescale == nil {
		if u.rescale, err = u.executor.Load(layout.Rescale(), false); err != nil {
			return u.fail(err)
		}
	}
	if err := u.set(layout.Factor, u.factor, runs*world/total); err != nil {
		return u.fail(err)
	}
	return u.fail(u.rescale.Run(&u.step, exec.Kind{}, nil))
}
