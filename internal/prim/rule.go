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
