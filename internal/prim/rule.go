package prim

import "math"

// Method is a family of optimizers.
type Method uint8

// The methods.
const (
	// SGD and Adam have PyTorch's arithmetic.
	SGD Method = iota
	Adam
	// Velocity is Gorgonia's momentum, which scales the gradient by the rate
	// before it enters the velocity. It differs from SGD once the rate changes.
	Velocity
	// RMSProp is Gorgonia's and TensorFlow's, with Epsilon inside the root.
	RMSProp
)

// Rule holds an optimizer's settings for one step.
type Rule struct {
	Method       Method
	LearningRate float64
	WeightDecay  float64
	Momentum     float64 // SGD, where zero means that there is no velocity, and Velocity
	Nesterov     bool
	Beta1, Beta2 float64 // Adam; RMSProp has only the second
	Epsilon      float64
	Decoupled    bool // AdamW: decay shrinks the weight and stays out of the gradient

	// Gorgonia's solvers first turn the gradient into (g + L1·sign(w) + L2·w) / Batch,
	// limited to ±Clip. A zero leaves its part out. RMSProp averages the square
	// of the unclipped gradient, and takes L2·w off the weight instead.
	L1, L2, Batch, Clip float64

	Step int64 // counts from 1
}

// Moments returns how many state values the rule keeps for each weight.
func (r Rule) Moments() int {
	switch {
	case r.Method == Adam:
		return 2
	case r.Method != SGD || r.Momentum != 0:
		return 1
	}
	return 0
}

// ForRows returns the rule that gives the rows of a table the numbers of
// PyTorch's SparseAdam, which adds Epsilon before the bias correction:
// m / (√v + ε) · √c is m / (√(v/c) + ε/√c).
func (r Rule) ForRows() Rule {
	r.Epsilon /= math.Sqrt(1 - math.Pow(r.Beta2, float64(r.Step)))
	return r
}

// Apply defines one element's update: weight w, gradient g, and moments m and
// v, which start at zero.
func (r Rule) Apply(w, g, m, v float64) (newW, newM, newV float64) {
	if r.Method == RMSProp {
		m = r.Beta2*m + (1-r.Beta2)*g*g
		return w - r.LearningRate*r.clipped(g)/math.Sqrt(m+r.Epsilon) - r.L2*w, m, v
	}
	if w != 0 {
		g += r.L1 * math.Copysign(1, w)
	}
	g = r.clipped((g + r.L2*w) / max(r.Batch, 1))
	if r.Decoupled {
		w *= 1 - r.LearningRate*r.WeightDecay
	} else {
		g += r.WeightDecay * w
	}
	switch {
	case r.Method == Adam:
		m += (1 - r.Beta1) * (g - m)
		v = r.Beta2*v + (1-r.Beta2)*g*g
		step := float64(r.Step)
		spread := math.Sqrt(v)/math.Sqrt(1-math.Pow(r.Beta2, step)) + r.Epsilon
		return w - r.LearningRate/(1-math.Pow(r.Beta1, step))*m/spread, m, v
	case r.Method == Velocity:
		m = r.Momentum*m - r.LearningRate*g
		return w + m, m, v
	case r.Momentum != 0:
		m = r.Momentum*m + g
		if r.Nesterov {
			g += r.Momentum * m
		} else {
			g = m
		}
	}
	return w - r.LearningRate*g, m, v
}

func (r Rule) clipped(g float64) float64 {
	if r.Clip == 0 {
		return g
	}
	return max(-r.Clip, min(r.Clip, g))
}

// Factors are the numbers of one step that are worked out once for all elements.
type Factors struct {
	Decay           float64 // the gradient is g + w·Decay
	Shrink, Rate    float64 // the new weight is w·Shrink - direction·Rate
	First           float64 // the momentum, or Adam's 1 - β1
	Keep, Second    float64 // β2 and 1 - β2
	Unbias, Epsilon float64 // Adam's divisor is √v·Unbias + Epsilon
}

// Factors returns what kernels need of the rule, apart from L1, L2, Batch and Clip.
func (r Rule) Factors() Factors {
	k := Factors{Decay: r.WeightDecay, Shrink: 1, Rate: r.LearningRate, First: r.Momentum}
	if r.Decoupled {
		// The conversion keeps an Arm processor from fusing the product, which would change a bit.
		k.Decay, k.Shrink = 0, 1-float64(r.LearningRate*r.WeightDecay)
	}
	switch r.Method {
	case Adam:
		step := float64(r.Step)
		k.Rate /= 1 - math.Pow(r.Beta1, step)
		k.First, k.Keep, k.Second = 1-r.Beta1, r.Beta2, 1-r.Beta2
		k.Unbias, k.Epsilon = 1/math.Sqrt(1-math.Pow(r.Beta2, step)), r.Epsilon
	case RMSProp:
		k.Shrink, k.Keep, k.Second, k.Epsilon = 1-r.L2, r.Beta2, 1-r.Beta2, r.Epsilon
	}
	return k
}
