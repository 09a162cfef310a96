package zoo

import (
	"errors"
	"hash"
	"hash/fnv"
	"slices"

	"github.com/chewxy/hm"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Op is a user-defined Gorgonia op that works element by element.
type Op struct {
	Name    string
	Inputs  int
	Element func(inputs []float64) float64
	// Slopes holds the derivative by each input, as an op of the same inputs.
	Slopes []*Op
	// Before, if set, is called each time the op runs, and may fail it.
	Before func() error
}

// Arity is part of gorgonia.Op.
func (o *Op) Arity() int { return o.Inputs }

// Type is part of gorgonia.Op.
func (o *Op) Type() hm.Type {
	return hm.NewFnType(slices.Repeat([]hm.Type{hm.TypeVariable('a')}, o.Inputs+1)...)
}

// InferShape is part of gorgonia.Op.
func (*Op) InferShape(in ...G.DimSizer) (tensor.Shape, error) {
	return in[0].(tensor.Shape).Clone(), nil
}

// ReturnsPtr is part of gorgonia.Op.
func (*Op) ReturnsPtr() bool { return false }

// CallsExtern is part of gorgonia.Op.
func (*Op) CallsExtern() bool { return false }

// OverwritesInput is part of gorgonia.Op.
func (*Op) OverwritesInput() int { return -1 }

// WriteHash is part of gorgonia.Op.
func (o *Op) WriteHash(h hash.Hash) { h.Write([]byte(o.Name)) }

// Hashcode is part of gorgonia.Op.
func (o *Op) Hashcode() uint32 { h := fnv.New32a(); o.WriteHash(h); return h.Sum32() }

func (o *Op) String() string { return o.Name }

// Do is part of gorgonia.Op.
func (o *Op) Do(in ...G.Value) (G.Value, error) {
	if o.Before != nil {
		if err := o.Before(); err != nil {
			return nil, err
		}
	}
	inputs, args := make([][]float64, len(in)), make([]float64, len(in))
	for i, v := range in {
		inputs[i] = Floats(v)
	}
	element := func(at int) float64 {
		for i := range args {
			args[i] = inputs[i][at]
		}
		return o.Element(args)
	}
	if _, isScalar := in[0].(G.Scalar); isScalar {
		return Constant(in[0].Dtype(), element(0)).Value(), nil
	}
	return Fill(in[0].Dtype(), element, in[0].Shape().Clone()...), nil
}

// DiffWRT is part of gorgonia.SDOp.
func (*Op) DiffWRT(inputs int) []bool { return slices.Repeat([]bool{true}, inputs) }

// SymDiff is part of gorgonia.SDOp.
func (o *Op) SymDiff(in G.Nodes, _, grad *G.Node) (G.Nodes, error) {
	if o.Slopes == nil {
		return nil, errors.New("its derivative is not defined")
	}
	grads := make(G.Nodes, len(in))
	for i, op := range o.Slopes {
		slope, err := G.ApplyOp(op, in...)
		if err != nil {
			return nil, err
		}
		if grads[i], err = G.HadamardProd(slope, grad); err != nil {
			return nil, err
		}
	}
	return grads, nil
}
