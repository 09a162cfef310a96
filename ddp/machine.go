// Package ddp trains a Gorgonia graph on many processes at once. NewMachine
// takes the place of gorgonia.NewTapeMachine; after each RunAll, every
// parameter's gradient is the mean over all ranks.
//
// A method that is called collective must be called by all ranks, in the same order.
package ddp

import (
	"cmp"
	"errors"
	"fmt"
	"runtime/debug"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Machine runs training steps of one graph. It is a gorgonia.VM, and like the
// others it is for one goroutine at a time.
type Machine struct {
	config   *config
	world    *comm.Comm
	groups   exec.Groups
	device   device.Device
	executor *exec.Executor
	planner  *planner.Planner
	costs    cost.Model

	variants map[string]*variant
	key      []byte // scratch for looking up a variant
	first    *variant
	latest   *variant

	bindings  *bindings
	gradients *gradients
	resident  *resident // nil while the weights live in the user's tensors
	uneven    *uneven   // nil without WithUnevenData
	tracer    *tracer   // nil without WithTrace

	position    state.Position
	evaluations uint64
	accumulated int // runs since the gradients were last averaged
	step        program.Step
	moves       []int
	verdict     []byte
	statistics  [][]byte // as they were before this step
	stats       Stats
	plan        *Plan
	err         error // once set, the machine runs no more
}

var _ gorgonia.VM = (*Machine)(nil)

var errClosed = errors.New("the machine is closed")

// NewMachine compiles the graph for training params. The graph must hold the
// gradients from gorgonia.Grad or Backpropagate, unless WithLoss is given.
//
// It is collective: it checks that all ranks have the same model, and gives
// them rank 0's weights. With no launcher the world is this process alone.
func NewMachine(g *gorgonia.ExprGraph, params gorgonia.Nodes, opts ...Option) (*Machine, error) {
	m := &Machine{config: configure(params, opts), variants: map[string]*variant{}}
	if err := m.start(g); err != nil {
		return nil, m.named(errors.Join(err, m.release()))
	}
	return m, nil
}

// named says whose error it is.
func (m *Machine) named(err error) error {
	switch {
	case err == nil:
		return nil
	case m.world == nil || m.world.WorldSize() == 1:
		return fmt.Errorf("ddp: %w", err)
	}
	return fmt.Errorf("ddp, on rank %d: %w", m.Rank(), err)
}

// onDevice runs a method's body on the device's thread.
func (m *Machine) onDevice(body func() error) error {
	if m.err != nil {
		return m.named(m.err)
	}
	m.device.Enter()
	defer m.device.Leave()
	return m.named(body())
}

// fail handles an error in the middle of a step. Other ranks may be waiting for
// collectives that this one will never start, so the job cannot go on.
func (m *Machine) fail(err error) error {
	if err != nil && m.WorldSize() > 1 {
		m.err = err
		m.world.Abort(err)
	}
	return err
}

// Rank returns this process's number, from 0.
func (m *Machine) Rank() int { return m.world.Rank() }

// WorldSize returns the number of ranks.
func (m *Machine) WorldSize() int { return m.world.WorldSize() }

// Group returns the ranks, for collectives of the caller's own.
func (m *Machine) Group() *allreduce.Group { return m.config.group }

// Reset does nothing: every RunAll is a whole step. It is there for gorgonia.VM.
func (m *Machine) Reset() {}

// Close frees the machine, and leaves its group open. Weights that the machine
// holds whole are handed back; for sharded or divided ones call SyncWeights first.
// It is collective only with WithTrace.
func (m *Machine) Close() error {
	if errors.Is(m.err, errClosed) {
		return nil
	}
	var err error
	if m.err == nil {
		err = m.onDevice(func() error {
			if err := m.executor.Settle(); err != nil {
				return err
			}
			var handing, tracing error
			if m.resident != nil && m.resident.isWhole() {
				handing = m.resident.handBack()
			}
			if m.tracer != nil {
				tracing = m.tracer.write(m.world)
			}
			return errors.Join(handing, tracing)
		})
	}
	return cmp.Or(err, m.named(m.release()))
}

// returnGarbage gives unused memory back to the system, which the runtime would
// do only after minutes, since a steady step never starts a collection.
func (m *Machine) returnGarbage() {
	const worthReturning = 4 << 20 // bytes of weights
	if m.planner.Bytes() >= worthReturning {
		debug.FreeOSMemory()
	}
}

func (m *Machine) release() (err error) {
	m.err = errClosed
	if m.device != nil {
		err = m.device.Close()
	}
	for _, group := range m.groups {
		if group != nil && group != m.world {
			err = cmp.Or(err, group.Close())
		}
	}
	m.executor, m.variants, m.latest = nil, nil, nil
	return err
}
