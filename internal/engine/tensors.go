package engine

import (
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/program"
	"gorgonia.org/gorgonia"
)

// Planned returns the solver in the plan as the user gave it, and its inside, or nils.
func (m *Machine) Planned() (gorgonia.Solver, *optimizer.Optimizer) {
	return m.config.Solver, m.config.Optimizer
}

// IsSteppedOutside reports whether the machine has left gradients for a solver outside its plan.
func (m *Machine) IsSteppedOutside() bool { return m.config.equipment != nil }

// SetGeneration places the machine's later checkpoints after all those in a directory.
func (m *Machine) SetGeneration(generation int64, dir string) {
	m.progress.Generation, m.progress.LatestIn = generation, dir
}

// Position returns where the machine stands in its run.
func (m *Machine) Position() state.Position { return m.progress.Position }

// Resume sets the position, and tells the machine that tensors were written.
func (m *Machine) Resume(position state.Position) error {
	return m.do(func() error {
		m.progress.Position = position
		return m.resumed()
	})
}

// Tensors finishes work in flight, then lists the state in an order that all ranks share.
func (m *Machine) Tensors() (tensors []state.Tensor, err error) {
	err = m.do(func() error {
		if m.progress.accumulated > 0 {
			return errors.New("gradients are being accumulated; call RunAll first")
		}
		tensors, err = m.tensors()
		if err != nil {
			return err
		}
		return midstream(m.executor.Settle())
	})
	for i, t := range tensors {
		tensors[i].Read = func(offset int, dst []byte) error { return m.do(func() error { return t.Read(offset, dst) }) }
		tensors[i].Write = func(offset int, src []byte) error { return m.do(func() error { return t.Write(offset, src) }) }
	}
	return tensors, err
}

// AuditForSaving is collective. It fails if the replicas differ, and returns the
// weights that no option lists.
func (m *Machine) AuditForSaving() (tensors []state.Tensor, err error) {
	err = m.do(func() error {
		if err := m.checkReplicasNow(); err != nil {
			return err
		}
		leaves, err := m.audit.inputs.unlisted(m.ranks.world)
		for _, leaf := range leaves {
			t := leafTensor(leaf, state.Weight)
			t.Unlisted = true
			tensors = append(tensors, t)
		}
		return err
	})
	return tensors, err
}

// Inputs lists the leaves that a file may show to be weights, by having their names.
func (m *Machine) Inputs() (tensors []state.Tensor) {
	for _, leaf := range m.audit.inputs.loadable() {
		if leaf.Node == nil || leaf.Value() != nil && leaf.Spec.Check(leaf.Value()) != nil {
			continue
		}
		t := leafTensor(leaf, state.Input)
		write := t.Write
		t.Write = func(offset int, src []byte) error {
			if leaf.Value() == nil {
				value, _ := leaf.Spec.New()
				if err := gorgonia.Let(leaf.Node, value); err != nil {
					return err
				}
			}
			m.audit.inputs.declareWeight(leaf)
			return write(offset, src)
		}
		tensors = append(tensors, t)
	}
	return tensors
}

func (m *Machine) tensors() ([]state.Tensor, error) {
	tensors, err := m.weightsAndStatistics()
	if err != nil {
		return nil, err
	}
	for moment, buffer := range m.planning.Layout.MomentBuffers {
		store := newStore(m.executor, m.ranks, m.planning, buffer)
		for i, leaf := range m.planning.Model.Params {
			tensors = append(tensors, store.tensor(i, parameter(leaf).Moment(m.config.Optimizer.Kind().Moments[moment])))
		}
	}
	for _, low := range m.planning.Layout.LowRanks {
		tensors = append(tensors, m.lowRankTensors(low)...)
	}
	return tensors, nil
}

func (m *Machine) weightsAndStatistics() (tensors []state.Tensor, err error) {
	model := m.planning.Model
	if m.resident != nil {
		if err := m.resident.take(false); err != nil {
			return nil, err
		}
	}
	add := func(leaf *importer.Leaf, t state.Tensor) {
		if failure := leaf.Spec.Check(leaf.Value()); failure != nil {
			err = fmt.Errorf("the weight %q %w", leaf.Name, failure)
		}
		tensors = append(tensors, inLeaf(leaf, t))
	}
	for i, leaf := range model.Params {
		if m.resident == nil {
			add(leaf, parameter(leaf))
			continue
		}
		held := m.resident.store.tensor(i, parameter(leaf))
		if !m.resident.isHollow(i) { // the next run will take the node's value again
			writeHeld, writeNode := held.Write, inLeaf(leaf, held).Write
			held.Write = func(offset int, src []byte) error { return errors.Join(writeHeld(offset, src), writeNode(offset, src)) }
		}
		tensors = append(tensors, held)
	}
	for _, leaf := range model.Frozen {
		add(leaf, describe(leaf, state.Weight))
	}
	for _, leaf := range model.Statistics {
		add(leaf, describe(leaf, state.Statistic))
	}
	return tensors, err
}

// describe gives a leaf's tensor, with no way to read or write it yet.
func describe(leaf *importer.Leaf, role state.Role) state.Tensor {
	return state.Tensor{Name: leaf.Name, Role: role, DType: leaf.Port.Buffer.DType, Shape: leaf.Port.Shape, Node: leaf.Node, PerRank: leaf.Ignored}
}

func parameter(leaf *importer.Leaf) state.Tensor {
	t := describe(leaf, state.Weight)
	t.Trained = true
	return t
}

// tensor places t in the store, as its parameter i.
func (s *store) tensor(i int, t state.Tensor) state.Tensor {
	t.Read = func(offset int, dst []byte) error { return s.read(i, offset, dst) }
	t.Write = func(offset int, src []byte) error { return s.write(i, offset, src) }
	return t
}

// leafTensor is state that lives in the user's own tensor.
func leafTensor(leaf *importer.Leaf, role state.Role) state.Tensor {
	return inLeaf(leaf, describe(leaf, role))
}

func inLeaf(leaf *importer.Leaf, t state.Tensor) state.Tensor {
	size := t.DType.Size()
	t.Read = func(offset int, dst []byte) error {
		copy(dst, values.Flat(leaf.Value())[offset*size:])
		return nil
	}
	t.Write = func(offset int, src []byte) error {
		memory, whole := values.Memory(leaf.Value())
		if !whole {
			memory = values.Flat(leaf.Value())
			defer values.Write(leaf.Value(), memory)
		}
		copy(memory[offset*size:], src)
		return nil
	}
	return t
}

// lowRankTensors gives PowerSGD's basis, and all ranks' residuals as one tensor.
func (m *Machine) lowRankTensors(low *distribute.LowRank) []state.Tensor {
	scratch := func(name string, buffer *program.Buffer, shape []int, start int, among *comm.Comm) state.Tensor {
		s := &store{m.executor, buffer, [][]distribute.Run{{{Start: start, Len: buffer.Len}}}, []*comm.Comm{among}}
		return s.tensor(0, state.Tensor{Name: "powersgd/" + low.Param.Name + "/" + name, Role: state.Scratch, DType: buffer.DType, Shape: shape})
	}
	residual := low.Residual.Buffer
	return []state.Tensor{
		scratch("basis", low.Basis.Buffer, low.Basis.Shape, 0, nil),
		scratch("residuals", residual, []int{m.WorldSize(), residual.Len}, m.Rank()*residual.Len, m.ranks.world),
	}
}
