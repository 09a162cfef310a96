// Package importer reads a Gorgonia graph and builds its forward part in the
// IR. Gorgonia's own backward nodes are only consulted for what they stand for.
package importer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/merges"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"gorgonia.org/gorgonia"
)

// Config says what to train and what to keep.
type Config struct {
	Params, Ignored, Frozen, Keep gorgonia.Nodes
	// Loss is nil when it is to be found from the graph's gradient nodes.
	Loss *gorgonia.Node
	// Replicas is the number of ranks that train on different batches.
	Replicas int
	// SyncBatchNorm takes batch statistics over all replicas.
	SyncBatchNorm bool
	// Weighted multiplies the loss's gradient by Model.Weight.
	Weighted bool
	// Base, if not nil, is the same model at other shapes. Its leaves stand for
	// this graph's parameters, frozen weights and statistics, in order.
	Base *Model
}

// Model is what every program made from one graph shares: its ports, and the
// things outside that each port stands for.
type Model struct {
	Config Config
	// Losses are the differentiated nodes.
	Losses gorgonia.Nodes
	// DType is the type of every parameter.
	DType          prim.DType
	Params, Frozen []*Leaf
	// Inputs are the input nodes in use that are neither parameters nor frozen.
	Inputs  []*Leaf
	Results []*Result
	// Statistics are the running means and variances of BatchNorm.
	Statistics []*Leaf
	// Weight is a scalar that the machine sets before each step.
	Weight *ir.Port

	forward    gorgonia.Nodes
	objectives []objective
	// inner is what the graph's gradient nodes are gradients of, if that is not
	// the loss, as in a gradient penalty; innerErr says why they cannot be used.
	inner     []objective
	innerErr  error
	gradients map[*gorgonia.Node]*gorgonia.Node
	mixedUp   map[*gorgonia.Node]bool
	leaves    map[*gorgonia.Node]*Leaf
	byBuffer  map[*program.Buffer]*Leaf
	norms     map[*gorgonia.Node]*norm
	slots     map[*gorgonia.Node]int
	slices    []*movableSlice
	// slicesMoved is set for good once a slice has had other bounds. Until then all are compiled as fixed.
	slicesMoved bool
	modes       []*bool
	trainable   []gorgonia.TrainModeOp
	scalars     []*steadyScalar
	tables      map[string]*Leaf
	blocks      []block
	warnings    []string
	// imports counts the calls of Import, and fallbacks holds what the first one met.
	imports    int
	fallbacks  []string
	keepsState bool
}

// Leaf is an input, a weight or a constant tensor.
type Leaf struct {
	Name string
	Port *ir.Port
	Spec values.Spec
	// Node is nil for state that lives on an op; Value works either way.
	Node  *gorgonia.Node
	Value func() gorgonia.Value
	// Ignored marks a parameter whose gradient stays on its rank.
	Ignored bool
	// Ranges has an entry for each use of the elements as indices.
	Ranges []layer.Range
}

// CheckIndices fails if an element of the leaf's memory is used as an index
// and is out of range. A machine calls it before a run, so that no kernel reads
// outside a table.
func (l *Leaf) CheckIndices(memory []byte) error {
	for _, r := range l.Ranges {
		if err := r.Check(l.Name, memory); err != nil {
			return err
		}
	}
	return nil
}

// Result is a value that leaves the machine after a run.
type Result struct {
	Node *gorgonia.Node
	Port *ir.Port
	Spec values.Spec
	// Reads are the variables to fill, and Sets the inputs to bind it to.
	Reads []*gorgonia.Value
	Sets  gorgonia.Nodes
	// NeedsBackward marks a gradient, or something made from one.
	NeedsBackward bool
}

// Analyse finds the losses, the forward nodes and what must be published.
func Analyse(g *gorgonia.ExprGraph, config Config) (*Model, error) {
	if err := config.check(g); err != nil {
		return nil, err
	}
	m := newModel(config)
	if err := m.addWeights(); err != nil {
		return nil, err
	}
	whole := inspect.Ancestors(inspect.Whole(g).AllNodes()...)
	own := whole
	if inspect.Whole(g) != g {
		own = inspect.Ancestors(g.AllNodes()...)
	}
	if err := m.findLosses(whole, own); err != nil {
		return nil, err
	}
	m.findGradients(whole)
	if err := m.findResults(own, inspect.Whole(g) != g); err != nil {
		return nil, err
	}
	m.forward = m.forwardNodes()
	if err := m.survey(whole); err != nil {
		return nil, err
	}
	m.watchScalars()
	return m, nil
}

func newModel(config Config) *Model {
	return &Model{
		Config: config, leaves: map[*gorgonia.Node]*Leaf{}, byBuffer: map[*program.Buffer]*Leaf{},
		norms: map[*gorgonia.Node]*norm{}, slots: map[*gorgonia.Node]int{}, tables: map[string]*Leaf{},
	}
}

// survey finds the inputs, state and faults of the forward nodes.
func (m *Model) survey(whole gorgonia.Nodes) error {
	for _, n := range m.forward {
		if inspect.Kind(n) != inspect.KindInput || m.leaves[n] != nil {
			continue
		}
		leaf, err := m.leaf(n)
		if err != nil {
			return err
		}
		m.Inputs = append(m.Inputs, leaf)
	}
	if err := m.watchOps(); err != nil {
		return err
	}
	if base := m.Config.Base; base != nil && len(m.Statistics) != len(base.Statistics) {
		return fmt.Errorf("the graph has %d BatchNorms, but the machine's first has %d", len(m.Statistics)/2, len(base.Statistics)/2)
	}
	var err error
	m.warnings, err = merges.Find(whole, slices.DeleteFunc(slices.Clone(m.forward), m.isGradient))
	return err
}

func (m *Model) isGradient(n *gorgonia.Node) bool { return m.gradients[n] != nil }

// Warnings names the nodes that Gorgonia may have merged without leaving a trace.
func (m *Model) Warnings() []string { return m.warnings }

func (c Config) check(g *gorgonia.ExprGraph) error {
	switch {
	case g == nil:
		return errors.New("the graph is nil")
	case len(c.Params) == 0:
		return errors.New("there are no parameters to train")
	}
	var loss gorgonia.Nodes
	if c.Loss != nil {
		loss = gorgonia.Nodes{c.Loss}
	}
	if err := cmp.Or(inspect.CheckLayout(), inspect.CheckLeaves(g, "parameter", c.Params),
		inspect.CheckLeaves(g, "frozen weight", c.Frozen), inspect.CheckNodes(g, "ignored parameter", c.Ignored),
		inspect.CheckNodes(g, "kept node", c.Keep), inspect.CheckNodes(g, "the loss", loss)); err != nil {
		return err
	}
	if c.Loss != nil && inspect.Count(c.Loss) != 1 {
		return fmt.Errorf("the loss %q has the shape %v; it must be a scalar", c.Loss.Name(), c.Loss.Shape())
	}
	return nil
}

func (m *Model) addWeights() error {
	if m.Config.Base != nil {
		return m.shareWeights()
	}
	for _, n := range slices.Concat(m.Config.Params, m.Config.Frozen) {
		if m.leaves[n] != nil {
			return fmt.Errorf("%q is both a parameter and frozen", n.Name())
		}
		leaf, err := m.leaf(n)
		if err != nil {
			return err
		}
		if len(m.Params) == len(m.Config.Params) {
			m.Frozen = append(m.Frozen, leaf)
			continue
		}
		m.Params = append(m.Params, leaf)
		buffer, first := leaf.Port.Buffer, m.Params[0]
		m.DType = first.Port.Buffer.DType
		if !buffer.DType.IsFloat() {
			return fmt.Errorf("parameter %q is %v; only float32 and float64 can be trained", leaf.Name, n.Dtype())
		}
		if buffer.DType != m.DType {
			return fmt.Errorf("parameter %q is %v but %q is %v; one machine trains one type", leaf.Name, n.Dtype(), first.Name, first.Spec.Dtype)
		}
		leaf.Port.Gradient = &program.Buffer{Name: "∇" + leaf.Name, DType: buffer.DType, Len: buffer.Len, Class: program.State}
	}
	for _, n := range m.Config.Ignored {
		if m.leaves[n] == nil || m.leaves[n].Port.Gradient == nil {
			return fmt.Errorf("%q is ignored but is not among the parameters", n.Name())
		}
		m.leaves[n].Ignored = true
	}
	m.Weight = ir.NewPort("step weight", m.DType)
	return nil
}

func (m *Model) shareWeights() error {
	base := m.Config.Base
	m.DType, m.Weight, m.Params, m.Frozen = base.DType, base.Weight, base.Params, base.Frozen
	if len(m.Config.Params) != len(m.Params) || len(m.Config.Frozen) != len(m.Frozen) {
		return fmt.Errorf("the graph has %d parameters and %d frozen weights, but the machine's first has %d and %d",
			len(m.Config.Params), len(m.Config.Frozen), len(m.Params), len(m.Frozen))
	}
	leaves := slices.Concat(m.Params, m.Frozen)
	for i, n := range slices.Concat(m.Config.Params, m.Config.Frozen) {
		leaf := leaves[i]
		if n.Name() != leaf.Name || n.Dtype() != leaf.Spec.Dtype || !slices.Equal(n.Shape(), leaf.Spec.Shape) {
			return fmt.Errorf("weight %d of the graph is %q, %v%v, but that of the machine's first is %q, %v%v",
				i, n.Name(), n.Dtype(), n.Shape(), leaf.Name, leaf.Spec.Dtype, leaf.Spec.Shape)
		}
		m.leaves[n], m.byBuffer[leaf.Port.Buffer] = leaf, leaf
	}
	return nil
}

// leaf returns the one Leaf of a node.
func (m *Model) leaf(n *gorgonia.Node) (*Leaf, error) {
	if leaf := m.leaves[n]; leaf != nil {
		return leaf, nil
	}
	name := n.Name()
	if inspect.Kind(n) != inspect.KindInput {
		name = fmt.Sprint("constant ", n.Shape())
	}
	leaf, err := m.addLeaf(name, values.SpecOf(n), n.Value)
	if err == nil {
		leaf.Node, m.leaves[n] = n, leaf
	}
	return leaf, err
}

func (m *Model) addLeaf(name string, spec values.Spec, value func() gorgonia.Value) (*Leaf, error) {
	port, err := newPort(name, spec)
	if err != nil {
		return nil, err
	}
	m.byBuffer[port.Buffer] = &Leaf{Name: name, Port: port, Spec: spec, Value: value}
	return m.byBuffer[port.Buffer], nil
}

func newPort(name string, spec values.Spec) (*ir.Port, error) {
	dtype, err := spec.Element()
	if err != nil {
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	if !spec.Scalar && len(spec.Shape) == 0 || slices.ContainsFunc(spec.Shape, func(size int) bool { return size < 1 }) {
		return nil, fmt.Errorf("%q has the shape %v; give it a full one with WithShape", name, spec.Shape)
	}
	return ir.NewPort(name, dtype, spec.Shape...), nil
}

// LeafOf returns the leaf that a buffer holds, or nil.
func (m *Model) LeafOf(buffer *program.Buffer) *Leaf { return m.byBuffer[buffer] }
