package solvers

import (
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/prim"
)

// arithmetic adapts the tensor package's engine interfaces to a single function.
// What that function does not take on goes to the standard engine.
type arithmetic struct {
	tensor.StdEng
	runner interface {
		run(call) (result tensor.Tensor, done bool, err error)
	}
}

// standard is an operation of the standard engine.
type standard func() (tensor.Tensor, error)

func (e *arithmetic) either(c call, otherwise standard) (tensor.Tensor, error) {
	result, done, err := e.runner.run(c)
	if done {
		return result, err
	}
	return otherwise()
}

func (e *arithmetic) Add(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: twoTensors, fn: prim.Add}, a: a, b: b, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Add(a, b, opts...) })
}

func (e *arithmetic) AddScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: withScalar(prim.Add, leftTensor), a: a, scalars: [2]any{b}, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.AddScalar(a, b, leftTensor, opts...) })
}

func (e *arithmetic) Sub(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: twoTensors, fn: prim.Sub}, a: a, b: b, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Sub(a, b, opts...) })
}

func (e *arithmetic) SubScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: withScalar(prim.Sub, leftTensor), a: a, scalars: [2]any{b}, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.SubScalar(a, b, leftTensor, opts...) })
}

func (e *arithmetic) Mul(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: twoTensors, fn: prim.Mul}, a: a, b: b, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Mul(a, b, opts...) })
}

func (e *arithmetic) MulScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: withScalar(prim.Mul, leftTensor), a: a, scalars: [2]any{b}, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.MulScalar(a, b, leftTensor, opts...) })
}

func (e *arithmetic) Div(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: twoTensors, fn: prim.Div}, a: a, b: b, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Div(a, b, opts...) })
}

func (e *arithmetic) DivScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: withScalar(prim.Div, leftTensor), a: a, scalars: [2]any{b}, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.DivScalar(a, b, leftTensor, opts...) })
}

func (e *arithmetic) Sqrt(a tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: oneTensor, fn: prim.Sqrt}, a: a, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Sqrt(a, opts...) })
}

func (e *arithmetic) Sign(a tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: oneTensor, fn: prim.Sign}, a: a, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Sign(a, opts...) })
}

func (e *arithmetic) InvSqrt(a tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: inverseRoot}, a: a, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.InvSqrt(a, opts...) })
}

func (e *arithmetic) Square(a tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: twoTensors, fn: prim.Mul}, a: a, b: a, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Square(a, opts...) })
}

func (e *arithmetic) Clamp(a tensor.Tensor, low, high any, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	c := call{operation: operation{form: clamped}, a: a, scalars: [2]any{low, high}, opts: opts}
	return e.either(c, func() (tensor.Tensor, error) { return e.StdEng.Clamp(a, low, high, opts...) })
}
