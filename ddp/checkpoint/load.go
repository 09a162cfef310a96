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
// hold every part that run names; other parts are ignored. Load refuses a file
// that was saved without an optimizer that had state, since training could not go
// on as it was. The whole file is checked first, so a damaged or unsuitable one
// changes nothing.
func Load(path string, run Run) (metadata map[string]string, err error) {
	err = run.loading("load", func(o *opened) error {
		return o.reading(path, openCheckpoint, func(file *reader) error {
			l := loader{opened: o, file: file}
			err := l.check()
			if err := file.approve(l.sources, err); err != nil {
				return err
			}
			if err := l.restore(); err != nil {
				return err
			}
			metadata = file.callersMetadata()
			return nil
		})
	})
	return metadata, err
}

// loader matches a checkpoint to a run.
type loader struct {
	*opened
	file    *reader
	record  record
	sources []source
	known   map[string]bool // the names that the run has a place for
}

// check finds whether the file suits the run, and where each tensor comes from. It changes nothing.
func (l *loader) check() (err error) {
	l.record, err = l.file.record()
	if err != nil {
		return err
	}
	if err := errors.Join(l.checkOptimizers(l.record), l.checkSampler(), l.checkRanks()); err != nil {
		return err
	}
	moments := make([][]state.Tensor, len(l.optimizers))
	for i := range moments {
		moments[i] = l.ownMoments(l.file.header, i, l.record.optimizers()[i])
	}
	if err := l.match(moments); err != nil {
		return err
	}
	for _, name := range l.file.names() {
		mayIgnore := strings.HasPrefix(name, momentPrefix) || strings.HasPrefix(name, scratchPrefix) || slices.Contains(l.record.Unlisted, name)
		switch {
		case l.known[name] || mayIgnore:
		case strings.HasPrefix(name, rankPrefix) && l.record.Ranks > 0:
			return fmt.Errorf("it has tensor %q, one rank's own value of a parameter that this machine does not ignore; "+
				"give it the same WithIgnored, or take rank 0's value with LoadWeights", name)
		default:
			return fmt.Errorf("it has tensor %q, which the model does not; LoadWeights can load a part of a file", name)
		}
	}
	return nil
}

func (l *loader) checkSampler() error {
	switch {
	case l.sampler == nil:
		return nil
	case l.record.Sampler == nil:
		return errors.New("it holds no sampler position; leave Run.Sampler nil")
	}
	trial := *l.sampler
	return trial.Seek(ddp.SamplerPosition(*l.record.Sampler))
}

func (l *loader) checkRanks() error {
	if l.record.Ranks == 0 || l.record.Ranks == l.size() {
		return nil
	}
	example := ""
	for _, name := range l.file.names() {
		if own, isRanks := strings.CutPrefix(name, ofRank(1, "")); isRanks {
			example = own
		}
	}
	return fmt.Errorf("each of the %d ranks that saved it had its own value of the ignored parameter %q, and this job has %d; "+
		"run as many, or give all rank 0's value with LoadWeights", l.record.Ranks, example, l.size())
}

// match finds the sources of the machine's tensors, and of each optimizer's own moments.
func (l *loader) match(moments [][]state.Tensor) error {
	l.sources, l.known = nil, map[string]bool{}
	for i, tensors := range append([][]state.Tensor{l.tensors}, moments...) {
		optimizer := max(i-1, 0) // the one in the plan is the only one
		for _, t := range tensors {
			if t.Role == state.Moment {
				t.PerRank = l.weight(t.Of).PerRank
			}
			prefix := strings.TrimSuffix(stored(t, optimizer).Name, t.Name)
			for _, own := range l.asInFile(l.file.header, prefix, t) {
				if err := l.matchOne(stored(own, optimizer)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (l *loader) matchOne(t state.Tensor) error {
	info, isInput := l.file.tensors[t.Name], t.Role == state.Input
	switch {
	case l.known[t.Name] && isInput:
		return nil
	case l.known[t.Name]:
		return fmt.Errorf("the model has two tensors named %q; give each parameter its own name with gorgonia.WithName", t.Name)
	}
	l.known[t.Name] = true
	switch {
	case info != nil && info.DType == storedTypes[t.DType] && slices.Equal(info.Shape, storedShape(t.Shape)):
		l.sources = append(l.sources, source{into: t, info: info})
	case t.Role == state.Scratch, isInput && (info == nil || slices.Contains(l.record.Unlisted, t.Name)):
	case info != nil:
		return fmt.Errorf("its tensor %q is %v%v, but the model's is %v%v", t.Name, info.DType, info.Shape, storedTypes[t.DType], t.Shape)
	case t.Role == state.Moment && l.record.Optimizer.Steps == 0: // an optimizer outside the plan has none before its first step
		l.sources = append(l.sources, source{into: t})
	default:
		return l.file.lacks(t.Name)
	}
	return nil
}

func (l *loader) restore() error {
	r := l.record
	moments := make([][]state.Tensor, len(l.optimizers))
	for i, savable := range l.optimizers {
		saved := r.optimizers()[i]
		moments[i] = savable.Restore(state.Progress{Steps: saved.Steps, Rate: saved.Rate}, l.ownWeights(l.file.header, i, saved))
	}
	// Now the moments can be written.
	if err := l.agree(l.match(moments)); err != nil {
		return err
	}
	if err := l.file.copy(l.sources); err != nil {
		return err
	}
	if len(l.optimizers) > 0 && r.LeftOut == nil {
		l.forgetSteppers()
	}
	err := l.machine.Resume(state.Position{Seed: r.Seed, Draws: r.Draws, Steps: r.Steps, Generation: r.Generation})
	if err == nil && l.sampler != nil {
		err = l.sampler.Seek(ddp.SamplerPosition(*r.Sampler))
	}
	return l.agree(err)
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
