// Package engine is the inside of a ddp.Machine: start-up, bindings, steps,
// state and checks. Machine joins the parts, and no part points back at it.
package engine

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Machine runs training steps. Package ddp defines its own Machine on this
// one, which is why no field is exported.
type Machine struct {
	config   *Config
	ranks    *ranks
	executor *exec.Executor
	planning *Planning
	graphs   graphs
	graph    // in use

	gradients  *gradients
	statistics *statistics
	resident   *resident // nil while the weights live in the user's tensors
	uneven     *uneven   // nil without uneven data
	recorder   *recorder
	audit      *audit

	lease    *lease
	progress progress
	err      error // once set, the machine runs no more
}

// progress counts a machine's runs.
type progress struct {
	state.Position
	evaluations uint64
	accumulated int // runs since the gradients were last averaged
}

var errClosed = errors.New("the machine is closed")

// New builds a machine. All ranks call it together.
func New(g *gorgonia.ExprGraph, config *Config) (*Machine, error) {
	m := &Machine{config: config}
	if err := m.start(g); err != nil {
		return nil, m.named(errors.Join(err, m.release()))
	}
	m.lease = newLease(m.resources())
	if m.WorldSize() > 1 {
		m.gradients.hold(m.lease)
	}
	return m, nil
}

// named says whose error it is.
func (m *Machine) named(err error) error {
	switch {
	case err == nil:
		return nil
	case m.ranks == nil || m.WorldSize() == 1:
		return fmt.Errorf("ddp: %w", err)
	}
	return fmt.Errorf("ddp, on rank %d: %w", m.Rank(), err)
}

// do runs a method's body on the device's thread, and ends the job if it fails in midstream.
func (m *Machine) do(body func() error) error {
	if m.err != nil {
		return m.named(m.err)
	}
	dev := m.executor.Device
	dev.Enter()
	defer runtime.KeepAlive(m)
	defer dev.Leave()
	m.planning.Model.KeepStatistics()
	err := m.graphs.tie()
	if err == nil {
		err = body()
	}
	m.planning.Model.NoteStatistics()
	if m.ranks.abortOn(err) {
		m.err = err
	}
	return m.named(err)
}

// Rank returns this process's number, from 0.
func (m *Machine) Rank() int { return m.ranks.world.Rank() }

// WorldSize returns the number of ranks.
func (m *Machine) WorldSize() int { return m.ranks.world.WorldSize() }

// Group returns the ranks.
func (m *Machine) Group() *allreduce.Group { return m.config.Group }

// Close hands back the weights that this rank holds whole, writes the trace,
// and frees the machine.
func (m *Machine) Close() error {
	if errors.Is(m.err, errClosed) {
		return nil
	}
	var err error
	if m.err == nil {
		err = m.do(func() error {
			if err := m.executor.Settle(); err != nil {
				return err
			}
			var handing error
			if m.resident != nil && m.resident.isWhole() {
				handing = m.resident.handBack()
			}
			return errors.Join(handing, m.recorder.writeTrace(m.ranks.world))
		})
	}
	return cmp.Or(err, m.named(m.release()))
}

// release leaves only what a closed machine still answers for: its rank, plan and times.
func (m *Machine) release() error {
	if m.lease != nil {
		m.lease.cleanup.Stop()
	}
	m.config.detachOptimizer()
	err := m.resources().free()
	if m.recorder != nil {
		m.recorder.latest, m.recorder.tracer = nil, nil
	}
	*m = Machine{config: m.config, ranks: m.ranks, planning: m.planning, recorder: m.recorder, progress: m.progress, err: errClosed}
	return err
}
