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
	inputKey
	Bytes           int
	Digest, History uint32
	// Seen is false until the input has had a value in a run.
	Seen, Preset, Loaded, Batch, Fixed bool
}

type inputKey struct {
	Graph int
	Name  string
}

func (w *watched) key() inputKey { return inputKey{w.graph, w.Name} }

// survey holds every rank's sightings.
type survey [][]sighting

// survey is collective.
func (in *inputs) survey(world *comm.Comm) (survey, error) {
	var own []sighting
	for _, w := range in.all {
		own = append(own, sighting{w.key(), w.Spec.Bytes(), w.digest, w.history, w.first != nil, w.preset, w.loaded, w.isBatch(), w.isFixed()})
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

func (s survey) has(holds func(sighting) bool) bool {
	return slices.ContainsFunc(s, func(row []sighting) bool { return slices.ContainsFunc(row, holds) })
}

func (s survey) hasBatches() bool { return s.has(func(v sighting) bool { return v.Batch }) }

// fixedInput is an input that no rank has changed, and that has one size on all.
type fixedInput struct {
	sighting
	// seenBy counts the ranks that have had a value for it. rank is the first of
	// them, and odd the first whose value is another, or -1.
	seenBy, rank, odd int
}

// fixed lists the fixed inputs in an order that all ranks share.
func (s survey) fixed() []*fixedInput {
	var list []*fixedInput
	byKey := map[inputKey]*fixedInput{}
	for rank, row := range s {
		for _, v := range row {
			if !v.Seen {
				continue
			}
			if byKey[v.inputKey] == nil {
				byKey[v.inputKey] = &fixedInput{sighting: v, rank: rank, odd: -1}
				list = append(list, byKey[v.inputKey])
			}
			f := byKey[v.inputKey]
			f.seenBy++
			f.Fixed = f.Fixed && v.Fixed && v.Bytes == f.Bytes
			f.Preset = f.Preset && v.Preset
			if f.odd < 0 && v.Digest != f.Digest {
				f.odd = rank
			}
		}
	}
	return slices.DeleteFunc(list, func(f *fixedInput) bool { return !f.Fixed })
}

// checkWeights refuses a weight that is missing from the parameters, and that each rank drew for itself.
func (s survey) checkWeights() error {
	if !s.hasBatches() {
		return nil
	}
	for _, f := range s.fixed() {
		if f.odd >= 0 {
			return fmt.Errorf("the input %q stays fixed while the batches change, and differs between ranks %d and %d, so they train different models; "+
				"if it is a weight, add it to the parameters or name it in WithFrozen, and if it is each rank's own data, name it in WithData", f.Name, f.rank, f.odd)
		}
	}
	return nil
}

// checkPartners names an input that tensor-parallel partners were fed differently.
func (s survey) checkPartners(first, other int) error {
	what := "the bounds of a slice"
	for i, v := range slices.Backward(s[other]) {
		if i < len(s[first]) && v.History != s[first][i].History {
			what = fmt.Sprintf("the input %q", v.Name)
		}
	}
	return fmt.Errorf("ranks %d and %d are tensor-parallel partners, but differ in %s; partners must be fed the same batches, so deal the data out by replica", first, other, what)
}

// unlisted returns the inputs that behave like weights, which a checkpoint must
// hold too: those that stay fixed while batches change, or that had their values
// from the start while others were yet to be bound. It is collective.
func (in *inputs) unlisted(world *comm.Comm) ([]*importer.Leaf, error) {
	for _, w := range in.all {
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
	batches, boundLate := s.hasBatches(), s.has(func(v sighting) bool { return !v.Preset })
	var leaves []*importer.Leaf
	for _, f := range s.fixed() {
		if f.Graph > 0 || f.odd >= 0 || f.seenBy < len(s) || !(batches || f.Loaded || boundLate && f.Preset) {
			continue
		}
		w := in.all[slices.IndexFunc(in.all, func(w *watched) bool { return w.key() == f.inputKey })]
		if w.Port.Buffer.DType.IsFloat() && prim.Count(w.Spec.Shape) > 1 { // a scalar is a setting, which the program owns
			leaves = append(leaves, w.Leaf)
		}
	}
	return leaves, nil
}
