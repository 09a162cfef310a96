package prim

import "math"

// Fn is a scalar function that is applied element by element.
type Fn uint8

// Load and Const are the leaves of an expression. Neg to ReLU take one
// argument and the rest two. Comparisons give 1 or 0.
const (
	Load Fn = iota
	Const

	Neg
	Abs
	Sign
	Ceil
	Floor
	Sqrt
	Exp
	Expm1
	Log
	Log1p
	Sin
	Cos
	Tanh
	Sigmoid
	// GELU is the tanh approximation, and GELUSlope its derivative.
	GELU
	GELUSlope
	Softplus
	// NormalCDF is the standard normal distribution function, (1 + erf(x/√2))/2.
	NormalCDF
	// ReLU gives -0 below zero and +0 at zero, so that its result alone tells
	// ReLUGrad where the slope is 1.
	ReLU

	Add
	Sub
	Mul
	Div
	Pow
	Max
	Min
	Less
	LessEq
	Equal
	NotEqual
	// ReLUGrad takes ReLU's result and the gradient of that result. It selects:
	// where the first is negative it gives 0, even if the second is not finite.
	ReLUGrad

	// FnCount is one more than the last Fn.
	FnCount
)

// GELU(x) is x·Sigmoid(GELULinear·x + GELUCubic·x³), which equals the usual form
// with tanh. Beyond GELUFlat its slope is exactly 0 or 1 in both float types.
const (
	GELULinear = 2 * math.Sqrt2 / math.SqrtPi
	GELUCubic  = 0.044715 * GELULinear
	GELUFlat   = 30
)

var fnNames = [FnCount]string{
	"load", "const", "neg", "abs", "sign", "ceil", "floor", "sqrt", "exp", "expm1", "log", "log1p",
	"sin", "cos", "tanh", "sigmoid", "gelu", "geluslope", "softplus", "normalcdf", "relu",
	"add", "sub", "mul", "div", "pow", "max", "min", "less", "lesseq", "equal", "notequal", "relugrad",
}

func (f Fn) String() string { return fnNames[f] }

// Arity returns the number of arguments.
func (f Fn) Arity() int {
	switch {
	case f < Neg:
		return 0
	case f < Add:
		return 1
	}
	return 2
}

// Eval defines the function; b is ignored by those of one argument. Max and
// Min pass a NaN on from either side.
func (f Fn) Eval(a, b float64) float64 {
	switch f {
	case Neg:
		return -a
	case Abs:
		return math.Abs(a)
	case Sign:
		return truth(a > 0) - truth(a < 0)
	case Ceil:
		return math.Ceil(a)
	case Floor:
		return math.Floor(a)
	case Sqrt:
		return math.Sqrt(a)
	case Exp:
		return math.Exp(a)
	case Expm1:
		return math.Expm1(a)
	case Log:
		return math.Log(a)
	case Log1p:
		return math.Log1p(a)
	case Sin:
		return math.Sin(a)
	case Cos:
		return math.Cos(a)
	case Tanh:
		return math.Tanh(a)
	case Sigmoid:
		return 1 / (1 + math.Exp(-a))
	case GELU:
		return a * Sigmoid.Eval(a*(GELULinear+GELUCubic*a*a), 0)
	case GELUSlope:
		a = min(max(a, -GELUFlat), GELUFlat)
		u := a * (GELULinear + GELUCubic*a*a)
		return Sigmoid.Eval(u, 0) * (1 + Sigmoid.Eval(-u, 0)*a*(GELULinear+3*GELUCubic*a*a))
	case Softplus:
		return max(a, 0) + math.Log1p(math.Exp(-math.Abs(a)))
	case NormalCDF:
		return math.Erfc(-a/math.Sqrt2) / 2
	case ReLU:
		if a < 0 {
			return math.Copysign(0, -1)
		}
		return math.Abs(a)
	case Add:
		return a + b
	case Sub:
		return a - b
	case Mul:
		return a * b
	case Div:
		return a / b
	case Pow:
		return math.Pow(a, b)
	case Max:
		return max(a, b)
	case Min:
		return min(a, b)
	case Less:
		return truth(a < b)
	case LessEq:
		return truth(a <= b)
	case Equal:
		return truth(a == b)
	case NotEqual:
		return truth(a != b)
	case ReLUGrad:
		if math.Signbit(a) {
			return 0
		}
		return b
	}
	panic("prim: " + f.String() + " has no value of its own")
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
