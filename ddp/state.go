package ddp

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

func init() {
	state.OfMachine = func(vm gorgonia.VM) (state.Machine, gorgonia.Solver) {
		if m, ok := vm.(*Machine); ok && m != nil {
			return inside{m}, m.config.solver
		}
		return nil, nil
	}
}

// inside is the machine as a checkpoint sees it.
type inside struct{ *Machine }

func (m inside) Position() state.Position { return m.position }

func (m inside) Resume(position state.Position) error {
	return m.onDevice(func() error {
		m.position = position
		m.bindings.resend()
		return nil
	})
}

func (m inside) Tensors() (tensors []state.Tensor, err error) {
	err = m.onDevice(func() error {
		if m.accumulated > 0 {
			return errors.New("gradients are being accumulated; call RunAll first")
		}
		if tensors, err = m.tensors(); err != nil {
			return err
		}
		return m.fail(m.executor.Settle())
	})
	for i, t := range tensors {
		tensors[i].Read = func(offset int, dst []byte) error { return m.onDevice(func() error { return t.Read(offset, dst) }) }
		tensors[i].Write = func(offset int, src []byte) error { return m.onDevice(func() error { return t.Write(offset, src) }) }
	}
	return tensors, err
}

func (m *Machine) tensors() ([]state.Tensor, error) {
	tensors, err := m.weightsAndStatistics()
	if err != nil {
		return nil, err
	}
	for moment, buffer := range m.planner.Layout.MomentBuffers {
		store := m.newStore(buffer)
		for i, leaf := range m.planner.Model.Params {
			name := state.MomentName(leaf.Name, m.config.optimizer.Rule().Method, moment)
			tensors = append(tensors, store.tensor(i, name, state.Moment, leaf.Port.Shape))
		}
	}
	for _, low := range m.planner.Layout.LowRanks {
		tensors = append(tensors, m.lowRankTensors(low)...)
	}
	return tensors, nil
}

func (m *Machine) weightsAndStatistics() (tensors []state.Tensor, err error) {
	model := m.planner.Model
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
		scratch("residuals", residual, []int{m.WorldSize(), residual.Len}, m.Rank()*residual.Len, m.world),
	}
}
