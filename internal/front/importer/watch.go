package importer

import (
	"fmt"
	"strconv"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const kindBatchNorm = "BatchNormOp"

// movableSlice is a Slice node, whose bounds UnsafeLet may replace between steps.
type movableSlice struct {
	node   *gorgonia.Node
	bounds *tensor.Slice
	axis   int
	size   int // of the sliced axis
	built  extent
	step   int // as last seen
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
		case inspect.KindDropout:
			fields := inspect.FieldsOf(n)
			m.modes = append(m.modes, inspect.Watch[bool](fields, "isTraining"))
			err = fields.Err()
		default:
			switch op := n.Op().(type) {
			case *layer.Op:
				m.watchBlock(n, op)
			case gorgonia.TrainModeOp:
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
	s.step, m.slices = s.built.step, append(m.slices, s)
	m.slots[n] = len(m.slices)
	return err
}

// Slots returns the length of the slice that Moves fills.
func (m *Model) Slots() int { return len(m.slices) + 1 }

// origin is the extent that a program for the given step is built with.
func (s *movableSlice) origin(step int) extent {
	if step == s.built.step {
		return s.built
	}
	return extent{0, step, s.built.count}
}

// Moves writes, by slot, how far each slice lies from where Import puts it. It
// also notes which scalar inputs have changed.
func (m *Model) Moves(moves []int) error {
	for _, s := range m.scalars {
		s.look()
	}
	for i, s := range m.slices {
		now, err := s.extent()
		if err != nil {
			return fmt.Errorf("the new bounds of %s: %w", s.node.Name(), err)
		}
		if now.count != s.built.count {
			return fmt.Errorf("the new bounds of %s take %d positions; they must keep the node's shape, with %d", s.node.Name(), now.count, s.built.count)
		}
		m.slicesMoved = m.slicesMoved || now != s.built
		s.step, moves[i+1] = now.step, now.start-s.origin(now.step).start
	}
	return nil
}

// AppendModes appends all that can change between steps and needs another
// program: whether each BatchNorm and dropout is training, and what Moves
// last found of slices and scalar inputs. Import builds the graph for the present modes.
func (m *Model) AppendModes(modes []byte) []byte {
	for _, training := range m.modes {
		modes = strconv.AppendBool(modes, *training)
	}
	modes = strconv.AppendBool(modes, m.slicesMoved)
	for _, s := range m.slices {
		modes = append(strconv.AppendInt(modes, int64(s.step), 10), ' ')
	}
	for _, s := range m.scalars {
		modes = strconv.AppendBool(modes, s.changed)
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
