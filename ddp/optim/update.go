package optim

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// update is one step's work, with a task for each parameter. Its buffers are
// kept from step to step.
type update struct {
	rule     prim.Rule
	operands []operand
	slots    []slot
	// lastUser maps memory to the last operand that uses it. A TapeMachine
	// without BindDualValues may give two parameters one gradient.
	lastUser map[*byte]int
}

type operand struct {
	param        gorgonia.ValueGrad
	weight, grad array
}

func (p operand) name() string {
	if named, ok := p.param.(gorgonia.Namer); ok {
		return named.Name()
	}
	return ""
}

// collect finds and checks the memory of every parameter.
func (u *update) collect(params []gorgonia.ValueGrad) error {
	if len(params) == 0 {
		return errors.New("the list of parameters is empty")
	}
	if u.lastUser == nil {
		u.lastUser = map[*byte]int{}
	}
	clear(u.lastUser)
	u.operands = u.operands[:0]
	for i, param := range params {
		if node, isNode := param.(*gorgonia.Node); param == nil || isNode && node == nil {
			return fmt.Errorf("parameter %d is nil", i)
		}
		p := operand{param: param}
		if err := p.open(); err != nil {
			return fmt.Errorf("parameter %d (%q): %w", i, p.name(), err)
		}
		if first, seen := u.lastUser[p.weight.start()]; seen && p.weight.offsets == nil {
			return fmt.Errorf("parameter %d (%q) is listed twice, or shares memory with parameter %d", i, p.name(), first)
		}
		u.lastUser[p.weight.start()], u.lastUser[p.grad.start()] = i, i
		u.operands = append(u.operands, p)
	}
	return nil
}

func (p *operand) open() (err error) {
	if p.weight, err = arrayOf(p.param.Value()); err != nil {
		return fmt.Errorf("its value %w", err)
	}
	grad, err := p.param.Grad()
	if err != nil {
		return fmt.Errorf("it has no gradient; run the machine first: %w", err)
	}
	if p.grad, err = arrayOf(grad); err != nil {
		return fmt.Errorf("its gradient %w", err)
	}
	if p.grad.dtype != p.weight.dtype || prim.Count(p.grad.shape) != prim.Count(p.weight.shape) {
		return fmt.Errorf("its value is %v%v, but its gradient is %v%v", p.weight.dtype, p.weight.shape, p.grad.dtype, p.grad.shape)
	}
	return nil
}

// Do updates one parameter.
func (u *update) Do(task, _ int) {
	p, moments := &u.operands[task], u.slots[task].moments
	clearGrad := u.lastUser[p.grad.start()] == task
	if p.weight.dtype == prim.Float32 {
		apply[float32](&u.rule, p, moments, clearGrad)
	} else {
		apply[float64](&u.rule, p, moments, clearGrad)
	}
}

func apply[T float32 | float64](rule *prim.Rule, p *operand, moments [2][]byte, clearGrad bool) {
	w, g := gather[T](p.weight), gather[T](p.grad)
	vec.Update(rule, 1, w, g, prim.As[T](moments[0]), prim.As[T](moments[1]), clearGrad)
	scatter(p.weight, w)
	scatter(p.grad, g)
}

// array is the memory of a Gorgonia value.
type array struct {
	dtype   prim.DType
	shape   []int
	memory  []byte
	offsets []int // of the elements in row-major order; nil when they lie that way
}

func (a array) start() *byte { return unsafe.SliceData(a.memory) }

func arrayOf(value gorgonia.Value) (array, error) {
	switch v := value.(type) {
	case nil:
		return array{}, errors.New("is not set")
	case *gorgonia.F32:
		return array{dtype: prim.Float32, memory: prim.Bytes(unsafe.Slice(v, 1))}, nil
	case *gorgonia.F64:
		return array{dtype: prim.Float64, memory: prim.Bytes(unsafe.Slice(v, 1))}, nil
	case *tensor.Dense:
		return arrayOfDense(v)
	}
	return array{}, fmt.Errorf("is a %T; it must be a float32 or float64 scalar or dense tensor", value)
}

func arrayOfDense(t *tensor.Dense) (array, error) {
	a := array{shape: t.Shape(), memory: t.Raw}
	switch t.Dtype() {
	case tensor.Float32:
		a.dtype = prim.Float32
	case tensor.Float64:
		a.dtype = prim.Float64
	default:
		return a, fmt.Errorf("holds %v; it must hold float32 or float64", t.Dtype())
	}
	if !t.IsNativelyAccessible() {
		return a, errors.New("is not in host memory")
	}
	if !t.RequiresIterator() && !t.DataOrder().IsColMajor() && len(a.memory) == prim.Count(a.shape)*a.dtype.Size() {
		return a, nil
	}
	strides := t.Strides()
	if len(strides) == 1 { // row and column vectors have a single stride
		strides = slices.Repeat(strides, len(a.shape))
	}
	a.offsets = make([]int, prim.Count(a.shape))
	for i := range a.offsets {
		for axis, rest := len(a.shape)-1, i; axis >= 0; axis, rest = axis-1, rest/a.shape[axis] {
			a.offsets[i] += rest % a.shape[axis] * strides[axis]
		}
	}
	return a, nil
}

// gather returns the elements in row-major order: in place, or a copy for a strided view.
func gather[T float32 | float64](a array) []T {
	elements := prim.As[T](a.memory)
	if a.offsets == nil {
		return elements
	}
	packed := make([]T, len(a.offsets))
	for i, offset := range a.offsets {
		packed[i] = elements[offset]
	}
	return packed
}

// scatter undoes gather.
func scatter[T float32 | float64](a array, packed []T) {
	elements := prim.As[T](a.memory)
	for i, offset := range a.offsets {
		elements[offset] = packed[i]
	}
}
