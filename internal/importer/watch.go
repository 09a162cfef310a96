package importer

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/inspect"
	"github.com/lockstep/lockstep/internal/values"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const (
	kindBatchNorm = "BatchNormOp"
	kindDropout   = "dropoutOp"
)

// movableSlice is a Slice node, whose bounds UnsafeLet may replace between steps.
type movableSlice struct {
	node   *gorgonia.Node
	bounds *tensor.Slice
	axis   int
	size   int // of the sliced axis
	built  extent
}

type extent struct{ start, step, count int }

// extent gives the positions that Gorgonia's shape for the bounds has room for.
func (s *movableSlice) extent() (extent, error) {
	start, end, step, err := tensor.SliceDetails(*s.bounds, s.size)
	step = max(step, 1)
	count := max(1, (end-start)/step)
	if count == 1 {
		step = 1
	}
	return extent{start, step, count}, err
}

// watchOps finds the settings and state that live on ops.
func (m *Model) watchOps() error {
	for _, n := range m.forward {
		if inspect.IsLeaf(n) || m.gradients[n] != nil {
			continue
		}
		var err error
		switch inspect.Kind(n) {
		case inspect.KindSlice:
			err = m.watchSlice(n)
		case kindBatchNorm:
			err = m.watchNorm(n)
		case kindDropout:
			fields := inspect.FieldsOf(n)
			m.modes = append(m.modes, inspect.Watch[bool](fields, "isTraining"))
			err = fields.Err()
		default:
			if op, ok := n.Op().(gorgonia.TrainModeOp); ok {
				m.trainable = append(m.trainable, op)
			}
		}
		if err != nil {
			return fmt.Errorf("%s: %w", n.Name(), err)
		}
	}
	return nil
}

func (m *Model) watchSlice(n *gorgonia.Node) error {
	fields := inspect.FieldsOf(n)
	s := &movableSlice{node: n, bounds: inspect.Watch[tensor.Slice](fields, "Slice"), axis: fields.Int("along")}
	if err := fields.Err(); err != nil {
		return err
	}
	var err error
	s.size = inspect.Children(n)[0].Shape()[s.axis]
	s.built, err = s.extent()
	m.slices = append(m.slices, s)
	m.slots[n] = len(m.slices)
	return err
}

func (m *Model) watchNorm(n *gorgonia.Node) error {
	fields, op := inspect.FieldsOf(n), n.Op().(*gorgonia.BatchNormOp)
	m.modes = append(m.modes, inspect.Watch[bool](fields, "training"))
	mean, variance := op.Stats()
	// A new op's variance is zero until a machine resets it. Loaded statistics stay.
	if memory, _ := values.Memory(variance); !slices.ContainsFunc(memory, func(b byte) bool { return b != 0 }) {
		if err := op.Reset(); err != nil {
			return err
		}
	}
	norm := &Norm{}
	var err error
	name := fmt.Sprint("batchnorm", len(m.Norms))
	if norm.Mean, err = m.addLeaf(name+"/running_mean", values.Like(mean), func() gorgonia.Value { return mean }); err != nil {
		return err
	}
	if norm.Variance, err = m.addLeaf(name+"/running_var", values.Like(variance), func() gorgonia.Value { return variance }); err != nil {
		return err
	}
	m.norms[n], m.Norms = norm, append(m.Norms, norm)
	return fields.Err()
}

// Slots returns the length of the slice that Moves fills.
func (m *Model) Slots() int { return len(m.slices) + 1 }

// Moves writes, by slot, how far each slice has moved since Analyse.
func (m *Model) Moves(moves []int) error {
	for i, s := range m.slices {
		now, err := s.extent()
		if err != nil {
			return fmt.Errorf("the new bounds of %s: %w", s.node.Name(), err)
		}
		if now.step != s.built.step || now.count != s.built.count {
			return fmt.Errorf("the new bounds of %s take %d positions with step %d; they must keep the node's %d and step %d",
				s.node.Name(), now.count, now.step, s.built.count, s.built.step)
		}
		moves[i+1] = now.start - s.built.start
	}
	return nil
}

// AppendModes appends a byte for each BatchNorm and dropout: 1 if its op is
// training. Import builds the graph for the modes as they then are.
func (m *Model) AppendModes(modes []byte) []byte {
	for _, training := range m.modes {
		if modes = append(modes, 0); *training {
			modes[len(modes)-1] = 1
		}
	}
	return modes
}

// SetTraining tells users' own ops which mode they are about to run in.
func (m *Model) SetTraining(training bool) error {
	for _, op := range m.trainable {
		if err := op.SetTraining(training); err != nil {
			return err
		}
	}
	return nil
}
