package importer

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
)

// figure is a fact about one operation that may follow the batch size.
type figure struct {
	What string
	// Text must be equal wherever Shape is.
	Text  string
	Shape []int
	// Number is set for a constant whose elements are all alike.
	Number *float64
	// OfData marks a slice of an input's rows, by which a rank may take its share.
	OfData bool
}

type figures struct {
	Inputs  [][]int
	Figures []figure
}

// Figures encodes the constants, bounds and shapes, for another rank's CompareFigures.
func (m *Model) Figures() ([]byte, error) { return json.Marshal(m.figures()) }

func (m *Model) figures() (all figures) {
	behind := map[*gorgonia.Node]bool{}
	for i, n := range m.operations() {
		if m.isGradient(n) {
			continue
		}
		where := fmt.Sprintf("operation %d, %s", i, operationName(n))
		for _, operand := range operands(n) {
			if inspect.IsLeaf(operand) && inspect.Kind(operand) != inspect.KindInput {
				all.Figures = append(all.Figures, constantFigure("a constant in "+where, operand.Value()))
			} else if inspect.Kind(operand) == inspect.KindInput && !behind[operand] && !m.isWeight(operand) {
				behind[operand], all.Inputs = true, append(all.Inputs, operand.Shape())
			}
		}
		own := m.ownFigure(where, n)
		all.Figures = append(all.Figures, own)
		if own.OfData {
			all.Inputs = append(all.Inputs, own.Shape)
		}
	}
	return all
}

func (m *Model) isWeight(n *gorgonia.Node) bool {
	leaf := m.leaves[n]
	return leaf != nil && (leaf.Port.Gradient != nil || slices.Contains(m.Frozen, leaf))
}

func (m *Model) ownFigure(where string, n *gorgonia.Node) figure {
	op, isOwn := n.Op().(*layer.Op)
	if isOwn && op.Value != nil {
		return constantFigure("the value of "+where, op.Value)
	}
	if isOwn && op.Factor != nil {
		return constantFigure("the factor of "+where, gorgonia.NewF64(*op.Factor))
	}
	f := figure{What: where, Text: fmt.Sprint("the shape ", n.Shape()), Shape: n.Shape()}
	sliced := func(bounds layer.Bounds, manner string) {
		source := operands(n)[0]
		f.Text = fmt.Sprintf("the bounds %d:%d%s", bounds.Start, bounds.Start+bounds.Count, manner)
		f.Shape, f.OfData = []int{bounds.Count, bounds.Size}, inspect.Kind(source) == inspect.KindInput && !m.isWeight(source) && bounds.Axis == 0
	}
	switch kind := inspect.Kind(n); {
	case isOwn && op.Bounds != nil:
		sliced(*op.Bounds, "")
	case kind == inspect.KindSlice:
		s := m.slices[m.slots[n]-1]
		sliced(layer.Bounds{Axis: s.axis, Start: s.built.start, Count: s.built.count, Size: s.size}, fmt.Sprintf(" by %d on axis %d", s.built.step, s.axis))
	case kind == "atOp":
		f.Text, f.Shape = inspect.FieldsOf(n).Describe([]string{"coordinates"}), inspect.Children(n)[0].Shape()
	case kind == inspect.KindForeign && !isOwn:
		if text := n.Op().String(); !strings.Contains(text, "0x") { // an address differs between processes
			f.Text = text
		}
	}
	return f
}

func constantFigure(what string, value gorgonia.Value) figure {
	spec, memory := values.Like(value), values.Flat(value)
	f := figure{What: what, Shape: spec.Shape, Text: fmt.Sprintf("a tensor %v with the digest %.8x", spec.Shape, sha256.Sum256(memory))}
	dtype, err := spec.Element()
	size := int(spec.Dtype.Size())
	if err != nil || !dtype.IsFloat() || !slices.Equal(memory[size:], memory[:len(memory)-size]) {
		return f
	}
	number := dtype.Get(memory, 0)
	f.Text = fmt.Sprint(number)
	if !math.IsNaN(number) && !math.IsInf(number, 0) {
		f.Number = &number
	}
	return f
}

// CompareFigures says how this rank's graph differs from that of rank 0, whose
// Structure is the same, by more than their batch sizes explain.
func (m *Model) CompareFigures(ofRank0 []byte) error {
	var theirs figures
	if err := json.Unmarshal(ofRank0, &theirs); err != nil {
		return err
	}
	ours := m.figures()
	if len(ours.Figures) != len(theirs.Figures) || len(ours.Inputs) != len(theirs.Inputs) {
		return fmt.Errorf("this rank's graph has %d operations and constants, and rank 0's has %d", len(ours.Figures), len(theirs.Figures))
	}
	ratios := sizeRatios(ours.Inputs, theirs.Inputs)
	for i, f := range ours.Figures {
		if other := theirs.Figures[i]; !f.agrees(other, ratios) {
			return fmt.Errorf("%s has %s on this rank and %s on rank 0; every rank must build the same graph, "+
				"and a value that is meant to differ must be an input", f.What, f.Text, other.Text)
		}
	}
	return nil
}

// sizeRatios lists the factors by which a count of examples or elements differs
// between two ranks: by axis, by axis less one as in a variance, and by input.
func sizeRatios(ours, theirs [][]int) (ratios []float64) {
	for i, shape := range ours {
		if slices.Equal(shape, theirs[i]) {
			continue
		}
		whole := 1.0
		for axis := range min(len(shape), len(theirs[i])) {
			a, b := float64(shape[axis]), float64(theirs[i][axis])
			whole *= a / b
			ratios = append(ratios, a/b, (a-1)/(b-1))
		}
		ratios = append(ratios, whole)
	}
	return ratios
}

func (f figure) agrees(other figure, ratios []float64) bool {
	switch {
	case f.Text == other.Text, f.OfData, other.OfData:
		return true
	case f.Number == nil || other.Number == nil:
		return len(ratios) > 0 && !slices.Equal(f.Shape, other.Shape)
	}
	for _, ratio := range ratios {
		for _, power := range []float64{1, -1, 2, -2, 0.5, -0.5} {
			if math.Abs(*f.Number / *other.Number / math.Pow(ratio, power) - 1) < 1e-5 {
				return true
			}
		}
	}
	return false
}
