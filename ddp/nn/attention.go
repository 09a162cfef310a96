package nn

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// SplitHeads turns [batch, length, heads·size] into [batch, heads, length, size], with no copy.
func SplitHeads(x *gorgonia.Node, heads int) (*gorgonia.Node, error) {
	c := begin("SplitHeads", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 3 && heads > 0 && x.Shape()[2]%heads == 0,
		fmt.Sprintf("x must be [batch, length, width], with a width that divides into %d heads", heads)) {
		return nil, c.err
	}
	s := x.Shape()
	c.Settings = fmt.Sprint(heads)
	return c.end(x.Dtype(), []int{s[0], heads, s[1], s[2] / heads}, func(b *builder, args []*ir.Node) *ir.Node {
		return b.Permute(b.Reshape(args[0], s[0], s[1], heads, s[2]/heads), 0, 2, 1, 3)
	})
}

const byHeads = "[batch, heads, length, size]"

// MergeHeads undoes SplitHeads.
func MergeHeads(x *gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("MergeHeads", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 4, "x must be "+byHeads) {
		return nil, c.err
	}
	s := x.Shape()
	shape := []int{s[0], s[2], s[1] * s[3]}
	return c.end(x.Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node {
		return b.Reshape(b.Permute(args[0], 0, 2, 1, 3), shape...)
	})
}

// Positions numbers the tokens [batch, length] of each row from 0, for an
// Embedding of learned positions. In a generator it counts on from the tokens
// that are in the cache.
func Positions(tokens *gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("Positions", tokens)
	if c.err != nil || !c.require(len(tokens.Shape()) == 2, "the tokens must be [batch, length]") {
		return nil, c.err
	}
	s := tokens.Shape()
	return c.end(tensor.Int, s, func(b *builder, _ []*ir.Node) *ir.Node { return b.Positions(s[0], s[1]) })
}

// Rotary encodes positions in queries or keys [batch, heads, length, size], as
// Llama does: at position t, elements i and i + size/2 turn together by the
// angle t·base^(-2i/size).
func Rotary(x *gorgonia.Node, base float64) (*gorgonia.Node, error) {
	c := begin("Rotary", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 4 && base > 0, "x must be "+byHeads+", and the base above 0") {
		return nil, c.err
	}
	frequencies := make([]float64, x.Shape()[3]/2)
	for i := range frequencies {
		frequencies[i] = math.Pow(base, -float64(i)/float64(len(frequencies)))
	}
	c.Settings = fmt.Sprint(base)
	return c.rotary(frequencies)
}

// RotaryWith is Rotary with the angles t·frequencies[i], for models that rescale them.
func RotaryWith(x *gorgonia.Node, frequencies []float64) (*gorgonia.Node, error) {
	c := begin("RotaryWith", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 4, "x must be "+byHeads) {
		return nil, c.err
	}
	// Six digits, since hosts may round a power differently.
	c.Settings = fmt.Sprintf("frequencies with the digest %.4x", sha256.Sum256(fmt.Appendf(nil, "%.6g", frequencies)))
	return c.rotary(slices.Clone(frequencies))
}

func (c *call) rotary(frequencies []float64) (*node, error) {
	x, half := c.operands[0], len(frequencies)
	c.require(x.Shape()[3] == 2*half, fmt.Sprintf("the last axis must be even, and twice the %d frequencies", half))
	table := func() *tensor.Dense {
		value := tensor.New(tensor.Of(x.Dtype()), tensor.WithShape(half))
		for i, frequency := range frequencies {
			if x.Dtype() == tensor.Float32 {
				value.Float32s()[i] = float32(frequency)
			} else {
				value.Float64s()[i] = frequency
			}
		}
		return value
	}
	name := fmt.Sprintf("rotary frequencies %v %x", x.Dtype(), sha256.Sum256(prim.Bytes(frequencies)))
	return c.each(func(b *builder, x *ir.Node) *ir.Node {
		length := x.Shape[2]
		positions := b.Reshape(b.Convert(b.Positions(1, length), x.DType), 1, 1, length, 1)
		return b.Rotary(x, b.Mul(positions, alongLast(b, b.Table(name, table), 4)))
	})
}

// AttentionOptions are the settings of Attention. The zero value lets every query see every key.
type AttentionOptions struct {
	// Causal lets query t see only the keys from 0 to t.
	Causal bool
	// Mask, if not nil, is [batch, keys], of integers or floats, and 0 at the keys
	// that are padding. If the padding token is 0, the tokens are their own mask.
	Mask *gorgonia.Node
	// Dropout is the rate at which attention weights are dropped in training.
	Dropout float64
	// Scale multiplies the scores. Zero stands for 1/√size.
	Scale float64
}

// Attention is softmax(scale·q·kᵀ)·v, in memory that is linear in the length.
// All three are [batch, heads, length, size]. k and v may have fewer heads than
// q, each of which then serves a group of consecutive query heads. A query that
// sees no key gives zeros.
func Attention(q, k, v *gorgonia.Node, opts AttentionOptions) (*gorgonia.Node, error) {
	c := begin("Attention", append(gorgonia.Nodes{q, k}, given(v, opts.Mask)...)...)
	if !c.floats(q, k, v) {
		return nil, c.err
	}
	qs, ks, vs := q.Shape(), k.Shape(), v.Shape()
	if !c.require(len(qs) == 4 && len(ks) == 4 && len(vs) == 4, "q, k and v must be "+byHeads) {
		return nil, c.err
	}
	c.require(qs[0] == ks[0] && qs[3] == ks[3], "q and k must agree in batch and size")
	c.require(slices.Equal(ks[:3], vs[:3]), "k and v must agree in batch, heads and length")
	c.require(qs[1]%ks[1] == 0, "q's heads must be a multiple of k's")
	c.require(opts.Mask == nil || has(opts.Mask, ks[0], ks[2]) && (isInteger(opts.Mask) || opts.Mask.Dtype() == q.Dtype()),
		"the mask must be [batch, keys], of tensor.Int or q's type")
	c.require(0 <= opts.Dropout && opts.Dropout <= 1, fmt.Sprintf("the dropout rate %v is not from 0 to 1", opts.Dropout))
	opts.Scale = cmp.Or(opts.Scale, 1/math.Sqrt(float64(qs[3])))
	c.Settings, c.Fixed = fmt.Sprintf("causal %t, dropout %v, scale %v", opts.Causal, opts.Dropout, opts.Scale), []int{3}
	return c.end(q.Dtype(), ir.Resized(qs, 3, vs[3]), opts.build)
}

func (opts AttentionOptions) build(b *layer.Builder, args []*ir.Node) *ir.Node {
	q, k, v := args[0], args[1], args[2]
	settings := ir.AttentionOptions{Scale: opts.Scale, Causal: opts.Causal}
	if b.Training && opts.Dropout > 0 {
		settings.Dropout, settings.Stream = opts.Dropout, b.Stream()
	}
	cached := b.Past != nil && opts.Causal
	if cached {
		k, settings.Offset = b.Past.Extend(b, k)
		v, _ = b.Past.Extend(b, v)
	}
	if opts.Mask != nil {
		keep := args[3]
		if !keep.DType.IsFloat() {
			keep = b.Convert(keep, q.DType)
		}
		if cached {
			keep, _ = b.Past.Extend(b, b.Reshape(keep, keep.Shape[0], 1, keep.Shape[1], 1))
		}
		settings.Masks = []*ir.Node{b.Hide(b.Reshape(keep, k.Shape[0], 1, 1, k.Shape[2]))}
	}
	return b.Attention(q, k, v, settings)
}
