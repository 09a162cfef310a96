package importer

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
)

// steadyScalar is a scalar input that is compiled as a constant until its value
// first changes. Programs often spell constants as NewScalar(WithValue(…)), and
// the passes recognise GELU and the norms by their constants.
type steadyScalar struct {
	leaf    *Leaf
	value   float64
	changed bool
}

func (m *Model) watchScalars() {
	for _, leaf := range m.Inputs {
		value, ok := scalarOf(leaf)
		isSet := slices.ContainsFunc(m.Results, func(r *Result) bool { return slices.Contains(r.Sets, leaf.Node) })
		// A zero could fold a parameter's gradient away, and with it a place in the plan.
		if ok && value != 0 && !math.IsNaN(value) && !math.IsInf(value, 0) && !isSet && leaf.Node.Deriv() == nil {
			m.scalars = append(m.scalars, &steadyScalar{leaf: leaf, value: value})
		}
	}
}

func scalarOf(leaf *Leaf) (value float64, ok bool) {
	dtype := leaf.Port.Buffer.DType
	if !leaf.Spec.Scalar || !dtype.IsFloat() || leaf.Spec.Check(leaf.Value()) != nil {
		return 0, false
	}
	return dtype.Get(values.Flat(leaf.Value()), 0), true
}

func (s *steadyScalar) look() {
	if !s.changed {
		value, ok := scalarOf(s.leaf)
		s.changed = !ok || value != s.value
	}
}

func (im *importer) input(leaf *Leaf) *ir.Node {
	for _, s := range im.model.scalars {
		if s.leaf == leaf && !s.changed {
			return im.Const(leaf.Port.Buffer.DType, s.value)
		}
	}
	return im.Input(leaf.Port)
}
