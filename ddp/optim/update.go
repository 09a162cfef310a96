package optim

import (
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/values"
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
		if first, seen := u.lastUser[p.weight.start]; seen && !p.weight.strided {
			return fmt.Errorf("parameter %d (%q) is listed twice, or shares memory with parameter %d", i, p.name(), first)
		}
		u.lastUser[p.weight.start], u.lastUser[p.grad.start] = i, i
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
	clearGrad := u.lastUser[p.grad.start] == task
	if p.weight.dtype == prim.Float32 {
		apply[float32](&u.rule, p, moments, clearGrad)
	} else {
		apply[float64](&u.rule, p, moments, clearGrad)
	}
}

func apply[T float32 | float64](rule *prim.Rule, p *operand, moments [2][]byte, clearGrad bool) {
	w, g := values.Flat(p.weight.value), values.Flat(p.grad.value)
	vec.Update(rule, 1, prim.As[T](w), prim.As[T](g), prim.As[T](moments[0]), prim.As[T](moments[1]), clearGrad)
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
