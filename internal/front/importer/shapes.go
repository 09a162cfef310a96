package importer

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

func repeat(im *importer, op operation) *ir.Node {
	x, axis := op.args[0], op.Int("along")
	times := prim.Count(op.shape) / x.Count()
	return im.repeatEach(im.Reshape(x, ir.Resized(op.shape, axis, op.shape[axis]/times)...), axis, times)
}

// repeatEach repeats every position of an axis where it stands.
func (im *importer) repeatEach(x *ir.Node, axis, times int) *ir.Node {
	result := ir.Resized(x.Shape, axis, x.Shape[axis]*times)
	if x.Shape[axis] == 1 {
		return im.Broadcast(x, result)
	}
	spread := slices.Insert(slices.Clone(x.Shape), axis+1, 1)
	return im.Reshape(im.Broadcast(im.Reshape(x, spread...), ir.Resized(spread, axis+1, times)), result...)
}

func upsample(im *importer, op operation) *ir.Node {
	scale := op.Int("stride") + 1
	return im.repeatEach(im.repeatEach(op.args[0], 2, scale), 3, scale)
}

func slice(im *importer, op operation) *ir.Node {
	slot := im.model.slots[op.node]
	if slot > 0 {
		s := im.model.slices[slot-1]
		at := s.origin(s.step)
		if !im.model.slicesMoved {
			slot = 0
		}
		return im.Slice(op.args[0], ir.Cut{Axis: s.axis, Start: at.start, Step: at.step, Slot: slot}, at.count)
	}
	return nil // made by an op's SymDiff
}

func concat(im *importer, op operation) (*ir.Node, error) {
	axis := op.Int("axis")
	if err := checkAxes(op.args[0], axis); err != nil {
		return nil, err
	}
	return im.Concat(axis, op.args...), nil
}

func at(im *importer, op operation) (*ir.Node, error) {
	x, coordinates := op.args[0], op.Ints("coordinates")
	if !slices.EqualFunc(coordinates, x.Shape, func(i, size int) bool { return 0 <= i && i < size }) {
		return nil, fmt.Errorf("%v is not a position in the shape %v", coordinates, x.Shape)
	}
	for axis, i := range coordinates {
		x = im.Range(x, axis, i, 1)
	}
	return x, nil
}

// gather has its indices checked on the host, so that no kernel reads outside the table.
func gather(im *importer, op operation) (*ir.Node, error) {
	table, indices, axis := op.args[0], op.args[1], op.Int("axis")
	if indices.DType != prim.Int64 {
		return nil, fmt.Errorf("the indices are %v; make them tensor.Int", indices.DType)
	}
	indices = im.CheckedIndices(op.node.Name(), indices, layer.Range{Limit: table.Shape[axis]})
	return im.Op(ir.Gather, ir.Resized(table.Shape, axis, indices.Count()), ir.Attrs{Axes: []int{axis}}, table, indices), nil
}
