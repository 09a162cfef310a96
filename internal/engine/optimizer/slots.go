package optimizer

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/prim"
)

// slot holds one parameter's moments.
type slot struct {
	node    *gorgonia.Node // nil until a Step has listed it, or if the parameter is no node
	watch   *solvers.Watch // of the node
	name    string
	group   int
	dtype   prim.DType
	shape   []int
	moments [2][]byte
}

func (o *Optimizer) newSlot(name string, dtype prim.DType, shape []int) slot {
	s := slot{name: name, dtype: dtype, shape: slices.Clone(shape)}
	for i := range o.Moments() {
		s.moments[i] = make([]byte, prim.Count(shape)*dtype.Size())
	}
	return s
}

func (s *slot) fits(p operand) bool {
	// Naming an unnamed node allocates, so the usual case compares pointers.
	same := p.node != nil && p.node == s.node || s.name == p.name()
	return same && s.dtype == p.weight.dtype && prim.Count(s.shape) == prim.Count(p.weight.shape)
}

// note records that the optimizer has updated the slot's parameter.
func (s *slot) note(node *gorgonia.Node, by *solvers.Stepper) {
	if node == nil {
		return
	}
	if node != s.node {
		s.node, s.watch = node, solvers.WatchBehind(node)
	}
	s.watch.Note(by)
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
	nodes := make(gorgonia.Nodes, len(operands))
	for i, p := range operands {
		nodes[i] = p.node
	}
	groups, err := o.groupsOf(nodes)
	if err != nil {
		return err
	}
	restored := make(map[string]slot, len(o.slots))
	for _, s := range o.slots {
		restored[s.name] = s
	}
	slots := make([]slot, len(operands))
	for i, p := range operands {
		s, found := restored[p.name()]
		switch {
		case o.progress.Steps == 0 || o.Moments() == 0:
			s = o.newSlot(p.name(), p.weight.dtype, p.weight.shape)
		case !found || !s.fits(p):
			return fmt.Errorf("the checkpoint has no optimizer state for parameter %q; to start afresh, load only its weights", p.name())
		}
		delete(restored, s.name)
		s.group = groups[i]
		slots[i] = s
	}
	o.slots, o.ordered = slots, true
	return nil
}
