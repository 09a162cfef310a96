package prim

import "math"

// Method is a family of optimizers.
type Method uint8

// The methods, with PyTorch's arithmetic.
const (
	SGD Method = iota
	Adam
)

// Rule holds an optimizer's settings for one step.
type Rule struct {
	Method       Method
	LearningRate float64
	WeightDecay  float64
	Momentum     float64 // SGD; zero means that there is no velocity
	Nesterov     bool
	Beta1, Beta2 float64 // Adam
	Epsilon      float64
	Decoupled    bool  // AdamW: decay shrinks the weight and stays out of the gradient
	Step         int64 // counts from 1
}

// Moments returns how many state values the rule keeps for each weight.
func (r Rule) Moments() int {
	switch {
	case r.Method == Adam:
		return 2
	case r.Momentum != 0:
		return 1
	}
	return 0
}

// Apply defines one element's update: weight w, gradient g, and moments m and
// v, which start at zero.
func (r Rule) Apply(w, g, m, v float64) (newW, newM, newV float64) {
	if r.Decoupled {
		w *= 1 - r.LearningRate*r.WeightDecay
	} else {
		g += r.WeightDecay * w
	}
	if r.Method == Adam {
		m += (1 - r.Beta1) * (g - m)
		v = r.Beta2*v + (1-r.Beta2)*g*g
		step := float64(r.Step)
		spread := math.Sqrt(v)/math.Sqrt(1-math.Pow(r.Beta2, step)) + r.Epsilon
		return w - r.LearningRate/(1-math.Pow(r.Beta1, step))*m/spread, m, v
	}
	if r.Momentum != 0 {
		m = r.Momentum*m + g
		if r.Nesterov {
			g += r.Momentum * m
		} else {
			g = m
		}
	}
	return w - r.LearningRate*g, m, v
}

// Factors are the numbers of one step that are worked out once for all elements.
type Factors struct {
	Decay           float64 // the gradient is g + w·Decay
	Shrink, Rate    float64 // the new weight is w·Shrink - direction·Rate
	First           float64 // the momentum, or Adam's 1 - β1
	Keep, Second    float64 // Adam's β2 and 1 - β2
	Unbias, Epsilon float64 // Adam's divisor is √v·Unbias + Epsilon
}

// Factors returns what kernels need of the rule.
func (r Rule) Factors() Factors {
	k := Factors{Decay: r.WeightDecay, Shrink: 1, Rate: r.LearningRate, First: r.Momentum}
	if r.Decoupled {
		k.Decay, k.Shrink = 0, 1-r.LearningRate*r.WeightDecay
	}
	if r.Method == Adam {
		step := float64(r.Step)
		k.Rate /= 1 - math.Pow(r.Beta1, step)
		k.First, k.Keep, k.Second = 1-r.Beta1, r.Beta2, 1-r.Beta2
		k.Unbias, k.Epsilon = 1/math.Sqrt(1-math.Pow(r.Beta2, step)), r.Epsilon
	}
	return k
}
