package checkpoint

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// Load restores a run from a file that Save wrote, and returns its metadata.
// If path is a directory it loads the Latest there. When there is nothing to
// load, the error matches fs.ErrNotExist on every rank.
//
// The file's weights must have the model's names, types and shapes, and it must
// hold every part that run names; other parts are ignored. The whole file is
// checked first, so a damaged or unsuitable one changes nothing.
func Load(path string, run Run) (metadata map[string]string, err error) {
	err = run.with("load", func(o *opened) error {
		return o.reading(path, func(file *reader) error {
			r, err := file.record()
			var sources []source
			if err == nil {
				sources, err = o.match(file.header, r)
			}
			if err := file.approve(sources, err); err != nil {
				return err
			}
			if err := o.restore(file, sources, r); err != nil {
				return err
			}
			metadata = file.callersMetadata()
			return nil
		})
	})
	return metadata, err
}

// match checks that the file suits the run, and says where each tensor comes
// from. It changes nothing.
func (o *opened) match(h *header, r record) ([]source, error) {
	if err := errors.Join(o.checkOptimizer(r.Optimizer), o.checkSampler(r.Sampler)); err != nil {
		return nil, err
	}
	var sources []source
	known := map[string]bool{}
	for _, t := range slices.Concat(o.tensors, o.momentsOf(o.ownWeights(h))) {
		name := storedName(t)
		if known[name] {
			return nil, fmt.Errorf("the model has two tensors named %q; give each parameter its own name with gorgonia.WithName", name)
		}
		known[name] = true
		info := h.tensors[name]
		switch {
		case info != nil && info.DType == storedTypes[t.DType] && slices.Equal(info.Shape, storedShape(t.Shape)):
			sources = append(sources, source{into: t, info: info})
		case t.Role == state.Scratch:
		case info != nil:
			return nil, fmt.Errorf("its tensor %q is %v%v, but the model's is %v%v", name, info.DType, info.Shape, storedTypes[t.DType], t.Shape)
		case t.Role == state.Moment && r.Optimizer.Steps == 0: // a stand-alone optimizer has none before its first step
			sources = append(sources, source{into: t})
		default:
			return nil, h.lacks(name)
		}
	}
	for _, name := range h.names() {
		if !known[name] && !strings.HasPrefix(name, momentPrefix) && !strings.HasPrefix(name, scratchPrefix) {
			return nil, fmt.Errorf("it has tensor %q, which the model does not; LoadWeights can load a part of a file", name)
		}
	}
	return sources, nil
}

func (o *opened) checkOptimizer(saved *optimizerRecord) error {
	switch {
	case o.optimizer == nil:
		return nil
	case saved == nil:
		return errors.New("it holds no optimizer; LoadWeights reads weights alone")
	case saved.Kind != kindOf(o.optimizer.Rule()):
		return fmt.Errorf("its optimizer is of kind %q, and this run's is %q; LoadWeights reads weights alone", saved.Kind, kindOf(o.optimizer.Rule()))
	}
	return nil
}

func (o *opened) checkSampler(saved *samplerRecord) error {
	switch {
	case o.sampler == nil:
		return nil
	case saved == nil:
		return errors.New("it holds no sampler position; leave Run.Sampler nil")
	}
	trial := *o.sampler
	return trial.Seek(ddp.SamplerPosition(*saved))
}

// ownWeights lists the weights whose saved moments a stand-alone optimizer will
// hold. Only the file knows them, since the optimizer may not have stepped yet.
func (o *opened) ownWeights(h *header) []state.Tensor {
	if o.optimizer == nil || o.optimizer.Attached() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(o.tensors), func(t state.Tensor) bool {
		return t.Role != state.Weight || h.tensors[state.MomentName(t.Name, o.optimizer.Rule().Method, 0)] == nil
	})
}

// momentsOf describes the weights' moments, which cannot be written yet.
func (o *opened) momentsOf(weights []state.Tensor) (moments []state.Tensor) {
	for _, w := range weights {
		rule := o.optimizer.Rule()
		for i := range rule.Moments() {
			moments = append(moments, state.Tensor{Name: state.MomentName(w.Name, rule.Method, i), Role: state.Moment, DType: w.DType, Shape: w.Shape})
		}
	}
	return moments
}

func (o *opened) restore(file *reader, sources []source, r record) error {
	if o.optimizer != nil {
		o.optimizer.Restore(state.Progress{Steps: r.Optimizer.Steps, Rate: r.Optimizer.Rate}, o.ownWeights(file.header))
		own := o.optimizer.Moments() // match put these last, in this order
		for i, t := range own {
			sources[len(sources)-len(own)+i].into = t
		}
	}
	if err := file.copy(sources); err != nil {
		return err
	}
	err := o.machine.Resume(state.Position{Seed: r.Seed, Draws: r.Draws, Steps: r.Steps})
	if err == nil && o.sampler != nil {
		err = o.sampler.Seek(ddp.SamplerPosition(*r.Sampler))
	}
	return o.agree(err)
}

func (h *header) lacks(name string) error {
	const shown = 6
	names := h.names()
	more := ""
	if len(names) > shown {
		names, more = names[:shown], fmt.Sprintf(" and %d more", len(names)-shown)
	}
	return fmt.Errorf("it has no tensor %q; it has %q%s", name, names, more)
}
