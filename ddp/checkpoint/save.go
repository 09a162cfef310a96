package checkpoint

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/engine/state"
)

// Save writes the run and the caller's metadata to path, making its directory
// if need be. When it returns nil the file is on disk. Until the new file is
// complete, whatever was at path stays as it was, even through a kill or a full
// disk. It refuses replicas that differ, and state that holds a NaN or an infinity.
//
// Metadata may be nil; keys that start with "lockstep." are reserved.
func Save(path string, run Run, metadata map[string]string) error {
	return run.saving("save", func(o *opened) error {
		r, tensors, err := o.contents()
		if err := o.agree(err); err != nil {
			return err
		}
		if err := o.compare(r.facts(), "all ranks must give their samplers one seed, and step them and their optimizers alike"); err != nil {
			return err
		}
		at := o.machine.Position()
		if o.isRoot() {
			at = placeAfterOthers(at, path)
		}
		r.Generation = at.Generation
		exports := make([]export, len(tensors))
		for i, t := range tensors {
			exports[i] = export{from: t, as: t}
		}
		err = o.write(path, exports, func() (map[string]string, error) { return withRecord(metadata, r) })
		if err == nil {
			o.machine.SetGeneration(at.Generation, at.LatestIn)
		}
		return err
	})
}

// contents returns all that is saved, with the names that tensors have in the file.
func (o *opened) contents() (record, []state.Tensor, error) {
	at := o.machine.Position()
	r := record{Steps: at.Steps, Seed: at.Seed, Draws: at.Draws}
	if o.sampler != nil {
		r.Sampler = new(samplerRecord(o.sampler.Position()))
	}
	tensors, err := o.recordOptimizers(&r)
	for _, t := range o.tensors {
		if t.Unlisted {
			r.Unlisted = append(r.Unlisted, t.Name)
		}
		if t.PerRank && o.size() > 1 {
			r.Ranks = o.size()
		}
		for _, own := range o.ofEachRank(t) {
			tensors = append(tensors, stored(own, 0))
		}
	}
	return r, tensors, err
}

// facts lists what would be lost if ranks differed, since only rank 0's record is saved.
func (r *record) facts() []string {
	facts := []string{"no sampler"}
	if s := r.Sampler; s != nil {
		facts[0] = fmt.Sprintf("a sampler with the seed %d at offset %d in epoch %d of %d samples", s.Seed, s.Offset, s.Epoch, s.Samples)
	}
	for _, o := range r.optimizers() {
		fact := fmt.Sprintf("an optimizer of kind %s after %d steps", o.Kind, o.Steps)
		if o.Rate != nil {
			fact += fmt.Sprint(" with the learning rate ", *o.Rate)
		}
		facts = append(facts, fact)
	}
	return facts
}
