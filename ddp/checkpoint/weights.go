package checkpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/engine/state"
)

type mapping struct {
	rename    func(string) string
	transpose func(string) bool
}

// Option tells LoadWeights how a file differs from the model.
type Option func(*mapping)

// WithNames gives the file's name for each of the model's tensors. A tensor
// that it maps to "" keeps its value.
func WithNames(inFile func(name string) string) Option {
	return func(m *mapping) { m.rename = inFile }
}

// WithTransposed says which matrices, by the model's names, the file holds
// transposed. PyTorch's Linear keeps its weight as [out, in].
func WithTransposed(transposed func(name string) bool) Option {
	return func(m *mapping) { m.transpose = transposed }
}

// LoadWeights sets a machine's parameters, frozen weights and BatchNorm
// statistics from any safetensors file, such as a checkpoint or one that PyTorch
// wrote, and leaves the rest of the run alone. As with Load, path may be a
// directory, and a damaged or unsuitable file changes nothing.
//
// Tensors that the model lacks are ignored. F16, BF16, F32 and F64 are converted
// to the model's type, and axes of size one are disregarded, so a bias of [n]
// fits [1, n].
func LoadWeights(path string, machine *ddp.Machine, opts ...Option) error {
	var m mapping
	for _, opt := range opts {
		opt(&m)
	}
	return Run{Machine: machine}.with("load weights", func(o *opened) error {
		return o.reading(path, func(file *reader) error {
			sources, err := m.match(file.header, o.tensors)
			if err := file.approve(sources, err); err != nil {
				return err
			}
			if err := file.copy(sources); err != nil {
				return err
			}
			return o.agree(o.machine.Resume(o.machine.Position()))
		})
	})
}

func (m mapping) match(h *header, tensors []state.Tensor) ([]source, error) {
	var sources []source
	for _, t := range tensors {
		if t.Role != state.Weight && t.Role != state.Statistic {
			continue
		}
		name := t.Name
		if m.rename != nil {
			name = m.rename(name)
		}
		if name == "" {
			continue
		}
		s := source{into: t, info: h.tensors[name], transposed: m.transpose != nil && m.transpose(t.Name)}
		if s.info == nil {
			return nil, fmt.Errorf("%w; WithNames maps or skips the model's %q", h.lacks(name), t.Name)
		}
		if err := s.check(); err != nil {
			return nil, fmt.Errorf("its tensor %q is %v%v, and the model's %q is %v%v: %w", name, s.info.DType, s.info.Shape, t.Name, storedTypes[t.DType], t.Shape, err)
		}
		sources = append(sources, s)
	}
	if len(sources) == 0 {
		return nil, errors.New("WithNames skips every tensor, so nothing would be loaded")
	}
	return sources, nil
}

func (s source) check() error {
	if s.converts() && (!s.into.DType.IsFloat() || floatReader(s.info.DType) == nil) {
		return errors.New("only floating-point types are converted")
	}
	if s.transposed && len(s.info.Shape) != 2 {
		return errors.New("only a matrix can be transposed")
	}
	have, want := withoutOnes(s.info.Shape), withoutOnes(storedShape(s.into.Shape))
	if s.transposed {
		slices.Reverse(have)
	}
	if slices.Equal(have, want) {
		return nil
	}
	if slices.Reverse(have); len(have) == 2 && slices.Equal(have, want) {
		return errors.New("the shapes differ; see WithTransposed")
	}
	return errors.New("the shapes differ")
}

func withoutOnes(shape []uint64) []uint64 {
	return slices.DeleteFunc(slices.Clone(shape), func(n uint64) bool { return n == 1 })
}
