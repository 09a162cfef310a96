package engine

import (
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/program"
	"gorgonia.org/gorgonia"
)

// Solver returns the optimizer in the plan as the user gave it, or nil.
func (m *Machine) Solver() gorgonia.Solver { return m.config.Solver }

// Position returns where the machine stands in its run.
func (m *Machine) Position() state.Position { return m.progress.Position }

// Resume sets the position, and tells the machine that tensors were written.
func (m *Machine) Resume(position state.Position) error {
	return m.do(func() error {
		m.progress.Position = position
		return nil
	})
}

// Tensors finishes work in flight, then lists the state in an order that all ranks share.
func (m *Machine) Tensors() (tensors []state.Tensor, err error) {
	err = m.do(func() error {
		if m.progress.accumulated > 0 {
			return errors.New("gradients are being accumulated; call RunAll first")
		}
		if tensors, err = m.tensors(); err != nil {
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

func (m *Machine) tensors() ([]state.Tensor, error) {
	tensors, err := m.weightsAndStatistics()
	if err != nil {
		return nil, err
	}
	for moment, buffer := range m.planning.Layout.MomentBuffers {
		store := newStore(m.executor, m.ranks, m.planning, buffer)
		for i, leaf := range m.planning.Model.Params {
			name := state.MomentName(leaf.Name, m.config.Optimizer.Rule().Method, moment)
			tensors = append(tensors, store.tensor(i, name, state.Moment, leaf.Port.Shape))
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
	add := func(leaf *importer.Leaf, role state.Role) {
		if failure := leaf.Spec.Check(leaf.Value()); failure != nil {
			err = fmt.Errorf("the weight %q %w", leaf.Name, failure)
		}
		tensors = append(tensors, leafTensor(leaf, role))
	}
	for i, leaf := range model.Params {
		if m.resident == nil {
			add(leaf, state.Weight)
			continue
		}
		held := m.resident.store.tensor(i, leaf.Name, state.Weight, leaf.Port.Shape)
		if leaf.Value() != m.resident.hollow[i] { // the next run will take the node's value again
			writeHeld, writeNode := held.Write, leafTensor(leaf, state.Weight).Write
			held.Write = func(offset int, src []byte) error { return errors.Join(writeHeld(offset, src), writeNode(offset, src)) }
		}
		tensors = append(tensors, held)
	}
	for _, leaf := range model.Frozen {
		add(leaf, state.Weight)
	}
	for _, leaf := range model.Statistics {
		add(leaf, state.Statistic)
	}
	return tensors, err
}

func (s *store) tensor(i int, name string, role state.Role, shape []int) state.Tensor {
	return state.Tensor{
		Name: name, Role: role, DType: s.buffer.DType, Shape: shape,
		Read:  func(offset int, dst []byte) error { return s.read(i, offset, dst) },
		Write: func(offset int, src []byte) error { return s.write(i, offset, src) },
	}
}

// leafTensor is state that lives in the user's own tensor.
func leafTensor(leaf *importer.Leaf, role state.Role) state.Tensor {
	dtype := leaf.Port.Buffer.DType
	return state.Tensor{
		Name: leaf.Name, Role: role, DType: dtype, Shape: leaf.Port.Shape,
		Read: func(offset int, dst []byte) error {
			copy(dst, values.Flat(leaf.Value())[offset*dtype.Size():])
			return nil
		},
		Write: func(offset int, src []byte) error {
			memory := values.Flat(leaf.Value())
			copy(memory[offset*dtype.Size():], src)
			values.Write(leaf.Value(), memory)
			return nil
		},
	}
}

// lowRankTensors gives PowerSGD's basis, and all ranks' residuals as one tensor.
func (m *Machine) lowRankTensors(low *distribute.LowRank) []state.Tensor {
	scratch := func(name string, buffer *program.Buffer, shape []int, start int, among *comm.Comm) state.Tensor {
		s := &store{m.executor, buffer, [][]distribute.Run{{{Start: start, Len: buffer.Len}}}, []*comm.Comm{among}}
		return s.tensor(0, "powersgd/"+low.Param.Name+"/"+name, state.Scratch, shape)
	}
	residual := low.Residual.Buffer
	return []state.Tensor{
		scratch("basis", low.Basis.Buffer, low.Basis.Shape, 0, nil),
		scratch("residuals", residual, []int{m.WorldSize(), residual.Len}, m.Rank()*residual.Len, m.ranks.world),
	}
}
