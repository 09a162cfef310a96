package optimizer

import (
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// Step is optim.Optimizer's.
func (o *Optimizer) Step(params []gorgonia.ValueGrad) error {
	switch {
	case o.groups == nil:
		return errUnmade
	case o.plan != nil:
		return o.plan.checkIdleStep(params)
	case o.lazy:
		return errors.New("LazyAdam must know which rows were looked up, so it works only in a machine's plan; give it to ddp.WithOptimizer")
	}
	if err := o.update.collect(params); err != nil {
		return err
	}
	if err := o.matchSlots(o.update.operands); err != nil {
		return err
	}
	for i := range o.slots {
		o.slots[i].note(o.update.operands[i].node, &o.identity)
	}
	o.update.rules, o.update.slots = o.Rules(), o.slots
	o.update.run(o.slots[0].watch.Equipment())
	o.progress.Steps++
	return nil
}

// step is one step's work. Its buffers are kept from step to step.
type step struct {
	rules    []prim.Rule
	operands []operand
	slots    []slot
	tasks    []task
	// lastUser maps memory to the last operand that uses it. A TapeMachine
	// without BindDualValues may give two parameters one gradient.
	lastUser map[*byte]int
}

// task is a range of one operand's elements.
type task struct{ operand, from, to int }

type operand struct {
	param        gorgonia.ValueGrad
	node         *gorgonia.Node // nil if the parameter is of another type
	weight, grad array
}

func (p operand) name() string {
	if named, ok := p.param.(gorgonia.Namer); ok {
		return named.Name()
	}
	return ""
}

// collect finds and checks the memory of every parameter.
func (u *step) collect(params []gorgonia.ValueGrad) error {
	if len(params) == 0 {
		return errors.New("the list of parameters is empty")
	}
	if u.lastUser == nil {
		u.lastUser = map[*byte]int{}
	}
	clear(u.lastUser)
	u.operands = u.operands[:0]
	for i, param := range params {
		node, isNode := param.(*gorgonia.Node)
		if param == nil || isNode && node == nil {
			return fmt.Errorf("parameter %d is nil", i)
		}
		p := operand{param: param, node: node}
		if err := p.open(); err != nil {
			return fmt.Errorf("parameter %d (%q): %w", i, p.name(), err)
		}
		if first, seen := u.lastUser[p.weight.start]; seen && !p.weight.strided {
			return fmt.Errorf("parameter %d (%q) is listed twice, or shares memory with parameter %d", i, p.name(), first)
		}
		u.lastUser[p.weight.start], u.lastUser[p.grad.start] = i, i
		u.operands = append(u.operands, p)
	}
	return nil
}

func (p *operand) open() (err error) {
	p.weight, err = arrayOf(p.param.Value())
	if err != nil {
		return fmt.Errorf("its value %w", err)
	}
	grad, err := p.param.Grad()
	if err != nil {
		return fmt.Errorf("it has no gradient; run the machine first: %w", err)
	}
	p.grad, err = arrayOf(grad)
	if err != nil {
		return fmt.Errorf("its gradient %w", err)
	}
	if p.grad.dtype != p.weight.dtype || prim.Count(p.grad.shape) != prim.Count(p.weight.shape) {
		return fmt.Errorf("its value is %v%v, but its gradient is %v%v", p.weight.dtype, p.weight.shape, p.grad.dtype, p.grad.shape)
	}
	return nil
}

// run makes the update, on the threads of the machine that made the gradients if there is one.
func (u *step) run(machine *solvers.Equipment) {
	const piece = 1 << 15
	u.tasks = u.tasks[:0]
	for i, p := range u.operands {
		count, length := prim.Count(p.weight.shape), piece
		// Such operands may overlap others, and a copy is put back whole.
		if p.weight.strided || p.grad.strided || u.lastUser[p.grad.start] != i {
			machine, length = nil, count
		}
		for from := 0; from < count; from += length {
			u.tasks = append(u.tasks, task{i, from, min(from+length, count)})
		}
	}
	machine.Run(len(u.tasks), u)
}

// Do is one task.
func (u *step) Do(number, _ int) {
	if t := u.tasks[number]; u.operands[t.operand].weight.dtype == prim.Float32 {
		apply[float32](u, t)
	} else {
		apply[float64](u, t)
	}
}

func apply[T float32 | float64](u *step, t task) {
	p, s := &u.operands[t.operand], &u.slots[t.operand]
	part := func(memory []byte) []T {
		if memory == nil {
			return nil
		}
		return prim.As[T](memory)[t.from:t.to]
	}
	w, g, clearGrad := values.Flat(p.weight.value), values.Flat(p.grad.value), u.lastUser[p.grad.start] == t.operand
	vec.Update(&u.rules[s.group], 1, part(w), part(g), part(s.moments[0]), part(s.moments[1]), clearGrad)
	p.weight.store(w)
	p.grad.store(g)
}

// array is a Gorgonia value that can be updated.
type array struct {
	value   gorgonia.Value
	dtype   prim.DType
	shape   []int
	start   *byte
	strided bool
}

func arrayOf(value gorgonia.Value) (array, error) {
	a := array{value: value}
	dense, isDense := value.(*tensor.Dense)
	switch _, isScalar := value.(gorgonia.Scalar); {
	case value == nil:
		return a, errors.New("is not set")
	case !isDense && !isScalar:
		return a, fmt.Errorf("is a %T; it must be a float32 or float64 scalar or dense tensor", value)
	case value.Dtype() != tensor.Float32 && value.Dtype() != tensor.Float64:
		return a, fmt.Errorf("holds %v; it must hold float32 or float64", value.Dtype())
	case isDense && len(dense.Raw) == 0:
		return a, errors.New("is held by a machine, which updates it itself")
	case isDense && !dense.IsNativelyAccessible():
		return a, errors.New("is not in host memory")
	}
	memory, whole := values.Memory(value)
	if isDense {
		memory, a.shape = dense.Raw, dense.Shape()
	}
	a.start, a.strided = unsafe.SliceData(memory), !whole
	var err error
	a.dtype, err = values.Spec{Dtype: value.Dtype()}.Element()
	return a, err
}

// store puts back the copy that values.Flat made of a strided value.
func (a array) store(flat []byte) {
	if a.strided {
		values.Write(a.value, flat)
	}
}
