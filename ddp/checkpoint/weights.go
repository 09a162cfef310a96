package checkpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// LoadWeights sets a machine's weights and BatchNorm statistics, and leaves the
// rest of the run alone. The path may be any safetensors file, a directory of
// checkpoints, or a Hugging Face model's folder, sharded or not. A damaged or
// unsuitable file changes nothing.
//
// Every parameter and frozen weight must be in the file, and any other input of
// the graph takes the file's tensor of its name if there is one. Tensors that the
// model lacks are ignored. F16, BF16, F32 and F64 are converted to the model's
// type, and axes of size one are disregarded, so a bias of [n] fits [1, n].
func LoadWeights(path string, machine *ddp.Machine, opts ...Option) error {
	return Run{Machine: machine}.loading("load weights", func(o *opened) error {
		from, err := o.fill(o.tensors, path, newMapping(opts))
		if err != nil {
			return err
		}
		// What is trained from these weights comes after them, with however few steps.
		at := o.machine.Position()
		if (candidate{generation: from.Generation, steps: from.Steps}).compareProgress(candidate{generation: at.Generation, steps: at.Steps}) > 0 {
			at.Generation = from.Generation + 1
		}
		return o.agree(o.machine.Resume(at))
	})
}

// Weights makes a predictor read its weights from a path, as LoadWeights does
// for a machine. It needs no other rank.
func Weights(path string, opts ...Option) ddp.Weights {
	return func(into []state.Tensor) error {
		_, err := ranks{}.fill(into, path, newMapping(opts))
		if err != nil {
			return fmt.Errorf("checkpoint: load weights: %w", err)
		}
		return nil
	}
}

// fill loads weights, and returns the file's record if it is a checkpoint.
func (r ranks) fill(tensors []state.Tensor, path string, m *mapping) (from record, err error) {
	err = r.reading(path, openWeights, func(file *reader) error {
		var sources []source
		var err error
		if file.ours() {
			from, err = file.record()
		}
		if err == nil {
			sources, err = m.match(file, from, tensors)
		}
		if err := file.approve(sources, err); err != nil {
			return err
		}
		return file.copy(sources)
	})
	return from, err
}

func (m *mapping) match(file *reader, from record, tensors []state.Tensor) ([]source, error) {
	var sources []source
	for _, t := range tensors {
		inModel := t.Name
		t.Name = m.nameOf(t)
		isInput := t.Role == state.Input
		if t.Name == "" || isInput && file.tensors[t.Name] == nil {
			continue
		}
		for _, own := range file.asInFile(file.header, "", t) {
			s := source{into: own, info: file.tensors[own.Name], transposed: m.transpose(inModel)}
			if s.info == nil {
				return nil, fmt.Errorf("%w; WithNames maps or skips the model's %q", file.lacks(own.Name), inModel)
			}
			err := s.check()
			if err != nil && isInput && slices.Contains(from.Unlisted, own.Name) {
				continue
			}
			if err != nil {
				return nil, fmt.Errorf("its tensor %q is %v%v, and the model's %q is %v%v: %w",
					own.Name, s.info.DType, s.info.Shape, inModel, storedTypes[t.DType], t.Shape, err)
			}
			sources = append(sources, s)
		}
	}
	if len(sources) == 0 {
		return nil, errors.New("WithNames skips every tensor, so nothing would be loaded")
	}
	return sources, nil
}

func (s source) check() error {
	if s.converts() && (!s.into.DType.IsFloat() || !isFloat(s.info.DType)) {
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
	slices.Reverse(have)
	if len(have) == 2 && slices.Equal(have, want) {
		return errors.New("the shapes differ; see WithTransposed")
	}
	return errors.New("the shapes differ")
}

func withoutOnes[T int | uint64](shape []T) []T {
	return slices.DeleteFunc(slices.Clone(shape), func(n T) bool { return n == 1 })
}
