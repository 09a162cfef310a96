package engine

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/prim"
)

// sighting is what one rank has seen of one input.
type sighting struct {
	Name            string
	Bytes           int
	Digest, History uint32
	// Seen is false until the input has had a value in a run, and First is true in the machine's first graph.
	Seen, First bool
	// Fed means that the rank has changed its graph's batches, and Fixed that it has left this input alone.
	Fed, Fixed     bool
	Preset, Loaded bool
}

// survey holds every rank's sightings.
type survey [][]sighting

// survey is collective.
func (in *inputs) survey(world *comm.Comm) (survey, error) {
	var own []sighting
	for i, f := range in.feeds {
		fed := f.hasBatches()
		for _, w := range f.inputs {
			own = append(own, sighting{
				Name: w.Name, Bytes: w.Spec.Bytes(), Digest: w.digest, History: w.history,
				Seen: w.first != nil, First: i == 0, Fed: fed, Fixed: w.isFixed(), Preset: w.preset, Loaded: w.loaded,
			})
		}
	}
	if world.WorldSize() == 1 {
		return survey{own}, nil
	}
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	texts, err := agree.Gather(world, "the survey of inputs", text)
	s := make(survey, len(texts))
	for rank := 0; rank < len(texts) && err == nil; rank++ {
		err = json.Unmarshal(texts[rank], &s[rank])
	}
	return s, err
}

// fixedInput is an input of the first graph that no rank has changed, and that
// has one size on all. Fed is set if any rank has changed its batches.
type fixedInput struct {
	sighting
	// seenBy counts the ranks that have had a value for it. rank is the first of
	// them, and odd the first whose value is another, or -1.
	seenBy, rank, odd int
}

// fixed lists the fixed inputs in an order that all ranks share.
func (s survey) fixed() []*fixedInput {
	var list []*fixedInput
	byName := map[string]*fixedInput{}
	for rank, row := range s {
		for _, v := range row {
			if !v.Seen || !v.First {
				continue
			}
			if byName[v.Name] == nil {
				byName[v.Name] = &fixedInput{sighting: v, rank: rank, odd: -1}
				list = append(list, byName[v.Name])
			}
			f := byName[v.Name]
			f.seenBy++
			f.Fixed = f.Fixed && v.Fixed && v.Bytes == f.Bytes
			f.Fed, f.Preset = f.Fed || v.Fed, f.Preset && v.Preset
			if f.odd < 0 && v.Digest != f.Digest {
				f.odd = rank
			}
		}
	}
	return slices.DeleteFunc(list, func(f *fixedInput) bool { return !f.Fixed })
}

// checkWeights refuses a weight that is missing from the parameters, and that each rank drew for itself.
func (s survey) checkWeights() error {
	for _, f := range s.fixed() {
		if f.Fed && f.odd >= 0 {
			return fmt.Errorf("the input %q stays fixed while the batches change, and differs between ranks %d and %d, so they train different models; "+
				"if it is a weight, add it to the parameters or name it in WithFrozen, and if it is each rank's own data, name it in WithData", f.Name, f.rank, f.odd)
		}
	}
	return nil
}

// checkPartners names an input that tensor-parallel partners were fed differently.
func (s survey) checkPartners(first, other int) error {
	what := "the bounds of a slice or the graphs that they ran"
	for i, v := range slices.Backward(s[other]) {
		if i < len(s[first]) && v.History != s[first][i].History {
			what = fmt.Sprintf("the input %q", v.Name)
		}
	}
	return fmt.Errorf("ranks %d and %d are tensor-parallel partners, but differ in %s; "+
		"partners must be fed the same batches, so deal the data out by replica", first, other, what)
}

// unlisted returns the inputs that behave like weights, which a checkpoint must
// hold too: those that stay fixed while batches change, or that had their values
// from the start while others were yet to be bound. It is collective.
func (in *inputs) unlisted(world *comm.Comm) ([]*importer.Leaf, error) {
	own := in.feeds[0].inputs
	for _, w := range own {
		if w.first == nil {
			in.read(w)
		}
	}
	s, err := in.survey(world)
	if err != nil {
		return nil, err
	}
	if err := s.checkWeights(); err != nil {
		return nil, err
	}
	boundLate := slices.ContainsFunc(slices.Concat(s...), func(v sighting) bool { return v.First && !v.Preset })
	var leaves []*importer.Leaf
	for _, f := range s.fixed() {
		isWeight := f.Fed || f.Loaded || boundLate && f.Preset
		if !isWeight || f.odd >= 0 || f.seenBy < len(s) {
			continue
		}
		w := own[slices.IndexFunc(own, func(w *watched) bool { return w.Name == f.Name })]
		if w.Port.Buffer.DType.IsFloat() && prim.Count(w.Spec.Shape) > 1 { // a scalar is a setting, which the program owns
			leaves = append(leaves, w.Leaf)
		}
	}
	return leaves, nil
}
