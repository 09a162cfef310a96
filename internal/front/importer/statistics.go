package importer

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
)

// norm holds a BatchNorm's running statistics, which live on its op.
type norm struct {
	mean, variance *Leaf
	// live is the memory of both, and noted a copy as NoteStatistics last saw them.
	live, noted [2][]byte
}

func (m *Model) watchNorm(n *gorgonia.Node) error {
	if m.norms[n] != nil {
		return nil
	}
	fields, op := inspect.FieldsOf(n), n.Op().(*gorgonia.BatchNormOp)
	m.modes = append(m.modes, inspect.Watch[bool](fields, "training"))
	mean, variance := op.Stats()
	if m.Config.Base != nil {
		return cmp.Or(fields.Err(), m.shareNorm(n, values.Like(mean)))
	}
	norm := &norm{live: [2][]byte{values.Flat(mean), values.Flat(variance)}}
	// A new op's variance is zero until a machine resets it. Loaded statistics stay.
	if !slices.ContainsFunc(norm.live[1], func(b byte) bool { return b != 0 }) {
		if err := op.Reset(); err != nil {
			return err
		}
	}
	norm.noted = [2][]byte{bytes.Clone(norm.live[0]), bytes.Clone(norm.live[1])}
	var err error
	name := fmt.Sprint("batchnorm", len(m.norms))
	if norm.mean, err = m.addLeaf(name+"/running_mean", values.Like(mean), func() gorgonia.Value { return mean }); err != nil {
		return err
	}
	if norm.variance, err = m.addLeaf(name+"/running_var", values.Like(variance), func() gorgonia.Value { return variance }); err != nil {
		return err
	}
	m.norms[n], m.Statistics = norm, append(m.Statistics, norm.mean, norm.variance)
	return fields.Err()
}

func (m *Model) shareNorm(n *gorgonia.Node, spec values.Spec) error {
	base := m.Config.Base
	for _, norm := range base.norms {
		if slices.Index(base.Statistics, norm.mean) == len(m.Statistics) && norm.mean.Spec.Dtype == spec.Dtype && norm.mean.Spec.Shape.Eq(spec.Shape) {
			m.norms[n], m.Statistics = norm, append(m.Statistics, norm.mean, norm.variance)
			m.byBuffer[norm.mean.Port.Buffer], m.byBuffer[norm.variance.Port.Buffer] = norm.mean, norm.variance
			return nil
		}
	}
	return fmt.Errorf("the machine's first graph has no BatchNorm %d of %v channels", len(m.norms), spec.Shape)
}

// NoteStatistics remembers the running statistics. Call it after writing them.
func (m *Model) NoteStatistics() {
	for _, norm := range m.norms {
		copy(norm.noted[0], norm.live[0])
		copy(norm.noted[1], norm.live[1])
	}
}

// KeepStatistics puts back the noted statistics of every BatchNorm whose op has
// wiped them, as it does in SetTraining(true) and so in NewTapeMachine. Call it
// before reading them.
func (m *Model) KeepStatistics() {
	for _, norm := range m.norms {
		if norm.isWiped() {
			copy(norm.live[0], norm.noted[0])
			copy(norm.live[1], norm.noted[1])
		}
	}
}

func (n *norm) isWiped() bool {
	buffer := n.mean.Port.Buffer
	for i := range buffer.Len {
		if buffer.DType.Get(n.live[0], i) != 0 || buffer.DType.Get(n.live[1], i) != 1 {
			return false
		}
	}
	return true
}
