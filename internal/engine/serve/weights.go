package serve

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernels/pages"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// array is an importer.Leaf without its node, so that the graph and the tensors
// on it can be collected.
type array struct {
	name   string
	port   *ir.Port
	spec   values.Spec
	ranges []layer.Range
}

func arrayOf(leaf *importer.Leaf) array { return array{leaf.Name, leaf.Port, leaf.Spec, leaf.Ranges} }

func (a array) checkIndices(memory []byte) error {
	for _, r := range a.ranges {
		if err := r.Check(a.name, memory); err != nil {
			return err
		}
	}
	return nil
}

// weight is an array that no run changes.
type weight struct {
	array
	role state.Role
	// loadable is false for constants, which no source is asked for.
	loadable bool
}

// snapshot is one version of all weights. It never changes, so runs share it
// with no lock, and a load makes a new one.
type snapshot struct {
	weights []weight
	memory  map[*program.Buffer][]byte
	packed  *cpu.PackedWeights
}

// draft lists the weights of the models' programs, with the values that their
// nodes have, uncopied. missing says why any other has none.
type draft struct {
	snapshot
	missing map[*program.Buffer]error
}

func newDraft() *draft {
	return &draft{snapshot{memory: map[*program.Buffer][]byte{}}, map[*program.Buffer]error{}}
}

// add takes in the leaves that a program reads, other than the model's inputs.
// Those of a later graph that the first lacks follow the length, so they are constants.
func (d *draft) add(model *importer.Model, g *ir.Graph, first bool) {
	leaves := slices.Concat(model.Frozen, model.Statistics)
	named := len(leaves)
	for _, n := range g.Nodes {
		if n.Op != ir.Input {
			continue
		}
		if leaf := model.LeafOf(n.Port.Buffer); leaf != nil && !slices.Contains(model.Inputs, leaf) {
			leaves = append(leaves, leaf)
		}
	}
	for i, leaf := range leaves {
		buffer := leaf.Port.Buffer
		if buffer.Constant {
			continue
		}
		buffer.Constant = true
		w := weight{array: arrayOf(leaf), role: state.Statistic, loadable: first && i < named}
		if i < len(model.Frozen) {
			w.role, w.loadable = state.Weight, first && !inspect.IsUnnamed(leaf.Node)
		}
		d.weights = append(d.weights, w)
		if err := leaf.Spec.Check(leaf.Value()); err != nil {
			d.missing[buffer] = fmt.Errorf("%q is not among the inputs, and %w", leaf.Name, err)
		} else {
			d.memory[buffer] = values.Flat(leaf.Value())
		}
	}
}

// next copies the weights, and lets source, if not nil, overwrite the copies.
func (s *snapshot) next(source state.Source, missing map[*program.Buffer]error) (*snapshot, error) {
	next := &snapshot{weights: s.weights, memory: map[*program.Buffer][]byte{}, packed: new(cpu.PackedWeights)}
	var wanted []state.Tensor
	written := map[*program.Buffer]bool{}
	for _, w := range s.weights {
		buffer := w.port.Buffer
		memory := pages.Alloc(buffer.Bytes())
		copy(memory, s.memory[buffer])
		next.memory[buffer] = memory
		if !w.loadable {
			continue
		}
		write := func(offset int, src []byte) error {
			copy(memory[offset*buffer.DType.Size():], src)
			written[buffer] = true
			return nil
		}
		wanted = append(wanted, state.Tensor{Name: w.name, Role: w.role, DType: buffer.DType, Shape: w.port.Shape, Trained: true, Write: write})
	}
	if source != nil {
		if err := source(wanted); err != nil {
			return nil, err
		}
	}
	for _, w := range s.weights {
		buffer := w.port.Buffer
		if missing[buffer] != nil && !written[buffer] {
			return nil, missing[buffer]
		}
		if err := w.checkIndices(next.memory[buffer]); err != nil {
			return nil, err
		}
	}
	return next, nil
}
