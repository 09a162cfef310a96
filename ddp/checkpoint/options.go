package checkpoint

import (
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// mapping is how a file of weights differs from the model.
type mapping struct {
	rename      func(string) string
	transpose   func(string) bool
	squeeze     func(string) bool
	edit        func(string, []float32) error
	dtype       Type
	trainedOnly bool
}

// Option tells LoadWeights, Weights or SaveWeights how a file differs from the
// model. One list can serve for both directions: loading ignores those that
// only say how to write.
type Option func(*mapping)

func newMapping(opts []Option) *mapping {
	m := &mapping{
		rename:    func(name string) string { return name },
		transpose: func(string) bool { return false },
		squeeze:   func(string) bool { return false },
	}
	for _, opt := range opts {
		opt(m)
	}
	return m
}

// nameOf returns a tensor's name in the file, or "" if it has no place there.
func (m *mapping) nameOf(t state.Tensor) string {
	if t.Role == state.Moment || t.Role == state.Scratch || m.trainedOnly && !t.Trained && t.Role != state.Statistic {
		return ""
	}
	return m.rename(t.Name)
}

// WithNames gives the file's name for each of the model's tensors. A tensor
// that it maps to "" is neither loaded nor saved.
func WithNames(inFile func(name string) string) Option {
	return func(m *mapping) {
		if inFile != nil {
			m.rename = inFile
		}
	}
}

// WithTransposed says which matrices, by the model's names, the file holds
// transposed. PyTorch's Linear keeps its weight as [out, in].
func WithTransposed(transposed func(name string) bool) Option {
	return func(m *mapping) {
		if transposed != nil {
			m.transpose = transposed
		}
	}
}

// WithTrainedOnly takes only what training changes, the parameters and the
// BatchNorm statistics, and leaves out frozen weights, as for a LoRA adapter.
func WithTrainedOnly() Option { return func(m *mapping) { m.trainedOnly = true } }

// WithSqueezed says which tensors, by the model's names, SaveWeights writes
// without their axes of size one. PyTorch keeps a bias of [1, n] as [n].
func WithSqueezed(squeezed func(name string) bool) Option {
	return func(m *mapping) {
		if squeezed != nil {
			m.squeeze = squeezed
		}
	}
}

// WithEdit has SaveWeights call edit on rank 0 with a copy of each float32
// tensor, under the model's name and in its layout, and write the copy as edit
// leaves it. This is the place to merge a LoRA adapter into its base.
func WithEdit(edit func(name string, values []float32) error) Option {
	return func(m *mapping) { m.edit = edit }
}

// Type is a floating-point type of a file.
type Type string

// The types, by PyTorch's names.
const (
	Float16  Type = "float16"
	BFloat16 Type = "bfloat16"
	Float32  Type = "float32"
	Float64  Type = "float64"
)

var fileTypes = map[Type]prim.DType{Float16: prim.Float16, BFloat16: prim.BFloat16, Float32: prim.Float32, Float64: prim.Float64}

// WithType has SaveWeights round to a type. The default is the model's.
func WithType(t Type) Option { return func(m *mapping) { m.dtype = t } }
