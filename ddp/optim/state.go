package optim

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

func init() {
	state.OfOptimizer = func(solver gorgonia.Solver) (state.SavableOptimizer, bool) {
		o, ok := solver.(*Optimizer)
		return inside{o}, ok && o != nil && o.pool != nil
	}
}

// slot holds one parameter's moments.
type slot struct {
	param   gorgonia.ValueGrad // nil until a Step has listed it
	name    string
	dtype   prim.DType
	shape   []int
	moments [2][]byte
}

func (o *Optimizer) newSlot(name string, dtype prim.DType, shape []int) slot {
	s := slot{name: name, dtype: dtype, shape: slices.Clone(shape)}
	for i := range o.rule.Moments() {
		s.moments[i] = make([]byte, prim.Count(shape)*dtype.Size())
	}
	return s
}

func (s *slot) fits(p operand) bool {
	// Naming an unnamed node allocates, so the usual case compares pointers.
	node, isNode := p.param.(*gorgonia.Node)
	known, _ := s.param.(*gorgonia.Node)
	return (isNode && node == known || s.name == p.name()) && s.dtype == p.weight.dtype && prim.Count(s.shape) == prim.Count(p.weight.shape)
}

// matchSlots makes slot i that of operand i.
func (o *Optimizer) matchSlots(operands []operand) error {
	if !o.ordered {
		return o.orderSlots(operands)
	}
	const advice = "list the same parameters in the same order each time, or use one optimizer for each list"
	if len(operands) != len(o.slots) {
		return fmt.Errorf("this step has %d parameters and the first had %d; %s", len(operands), len(o.slots), advice)
	}
	for i, p := range operands {
		if s := &o.slots[i]; !s.fits(p) {
			return fmt.Errorf("parameter %d is %q %v%v and was %q %v%v; %s", i, p.name(), p.weight.dtype, p.weight.shape, s.name, s.dtype, s.shape, advice)
		}
	}
	return nil
}

// orderSlots makes the slots at the first step, or finds restored ones by name.
func (o *Optimizer) orderSlots(operands []operand) error {
	restored := make(map[string]slot, len(o.slots))
	for _, s := range o.slots {
		restored[s.name] = s
	}
	slots := make([]slot, len(operands))
	for i, p := range operands {
		s, found := restored[p.name()]
		switch {
		case o.progress.Steps == 0 || o.rule.Moments() == 0:
			s = o.newSlot(p.name(), p.weight.dtype, p.weight.shape)
		case !found || !s.fits(p):
			return fmt.Errorf("the checkpoint has no optimizer state for parameter %q; to start afresh, load only its weights", p.name())
		}
		delete(restored, s.name)
		s.param = p.param
		slots[i] = s
	}
	o.slots, o.ordered = slots, true
	return nil
}

// inside gives machines and checkpoints methods that Optimizer does not export.
type inside struct{ o *Optimizer }

func (in inside) Rule() prim.Rule          { return in.o.nextRule() }
func (in inside) Advance()                 { in.o.progress.Steps++ }
func (in inside) Attached() bool           { return in.o.attached }
func (in inside) Progress() state.Progress { return in.o.progress }

func (in inside) Attach() error {
	switch {
	case in.o.attached:
		return errors.New("the optimizer is already in another machine's plan; make one for each machine")
	case in.o.progress.Steps > 0:
		return errors.New("the optimizer has already made steps; make a new one, and carry its state over with a checkpoint")
	}
	in.o.attached = true
	return nil
}

func (in inside) Moments() []state.Tensor {
	var tensors []state.Tensor
	for _, s := range in.o.slots {
		for i, memory := range s.moments[:in.o.rule.Moments()] {
			size := s.dtype.Size()
			tensors = append(tensors, state.Tensor{
				Name: state.MomentName(s.name, in.o.rule.Method, i), Role: state.Moment, DType: s.dtype, Shape: s.shape,
				Read:  func(offset int, dst []byte) error { copy(dst, memory[offset*size:]); return nil },
				Write: func(offset int, src []byte) error { copy(memory[offset*size:], src); return nil },
			})
		}
	}
	return tensors
}

func (in inside) Restore(progress state.Progress, weights []state.Tensor) {
	in.o.progress, in.o.slots, in.o.ordered = progress, nil, false
	for _, w := range weights {
		in.o.slots = append(in.o.slots, in.o.newSlot(w.Name, w.DType, w.Shape))
	}
}
