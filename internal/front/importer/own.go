package importer

import (
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
)

// layers returns the builder that ddp/nn's ops are given, with the importer as its host.
func (im *importer) layers() *layer.Builder {
	if im.built == nil {
		im.built = &layer.Builder{Builder: im.Builder, Host: im, Training: !im.evaluate}
	}
	return im.built
}

// Table implements layer.Host.
func (im *importer) Table(name string, build func() *tensor.Dense) *ir.Node {
	m := im.model
	if m.tables[name] == nil {
		value := build()
		// The op that made the table has checked its type and shape.
		m.tables[name], _ = m.addLeaf(name, values.Like(value), func() gorgonia.Value { return value })
	}
	return im.Input(m.tables[name].Port)
}

// CheckedIndices implements layer.Host. An input is checked before the run, when
// the caller can still mend it.
func (im *importer) CheckedIndices(name string, indices *ir.Node, r layer.Range) *ir.Node {
	source := indices
	for source.Op == ir.Reshape {
		source = source.Args[0]
	}
	if source.Op != ir.Input || im.model.byBuffer[source.Port.Buffer] == nil {
		return r.Guard(im.Builder, name, indices)
	}
	leaf := im.model.byBuffer[source.Port.Buffer]
	if !slices.Contains(leaf.Ranges, r) {
		leaf.Ranges = append(leaf.Ranges, r)
	}
	return indices
}

// block is the IDs of the nodes that one call of nn.Recompute made.
type block struct{ first, last int64 }

// watchBlock is called in trace order, so a block comes after those inside it, and replaces them.
func (m *Model) watchBlock(n *gorgonia.Node, op *layer.Op) {
	if op.Recomputes {
		m.blocks = slices.DeleteFunc(m.blocks, func(inner block) bool { return inner.first >= op.First })
		m.blocks = append(m.blocks, block{op.First, n.ID()})
	}
}

// blockOf numbers the blocks from 1.
func (m *Model) blockOf(n *gorgonia.Node) int {
	return 1 + slices.IndexFunc(m.blocks, func(b block) bool { return b.first <= n.ID() && n.ID() <= b.last })
}
