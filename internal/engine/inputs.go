package engine

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/prim"
)

// watchedRuns is how many of a graph's first runs have all their inputs read.
const watchedRuns = 8

// inputs follows the leaves that are neither parameters nor frozen. How they
// change, and how they compare between ranks, tells data from forgotten weights.
type inputs struct {
	all   []*watched
	feeds []*feed
	// hasPartners means that every batch counts, since partners must be fed alike.
	hasPartners bool
	digester    digester
	// news is set when there is something that the ranks have not yet judged together.
	news bool
}

// feed is the inputs of one graph.
type feed struct {
	inputs []*watched
	runs   int
	// moves is a running digest of the slices' bounds, which also pick data.
	moves uint32
}

// watched is one input.
type watched struct {
	*importer.Leaf
	// declared inputs are data by the user's word, and written ones are targets of Set.
	declared, written bool
	// preset means that it had a value when the machine was made.
	preset bool
	// loaded means that a file has given it a value, as one of its weights.
	loaded bool

	first  gorgonia.Value // nil until it has been seen
	digest uint32         // of the latest value
	// history is a running digest of its values.
	history uint32
	// varies means that its elements have changed, and rebound that it was given another tensor.
	varies, rebound bool
}

// add watches the inputs of one more graph.
func (in *inputs) add(model *importer.Model, data gorgonia.Nodes) *feed {
	f := &feed{}
	for _, leaf := range model.Inputs {
		w := &watched{Leaf: leaf, declared: slices.Contains(data, leaf.Node), preset: leaf.Spec.Check(leaf.Value()) == nil}
		w.written = slices.ContainsFunc(model.Results, func(result *importer.Result) bool { return slices.Contains(result.Sets, leaf.Node) })
		f.inputs = append(f.inputs, w)
	}
	in.all, in.feeds = append(in.all, f.inputs...), append(in.feeds, f)
	return f
}

// observe comes before a training run. It reads all inputs in the first runs and
// when a check is due, and otherwise only the batch, if partners must compare it.
func (in *inputs) observe(f *feed, moves []int, checkDue bool) {
	f.runs++
	all := checkDue || f.runs <= watchedRuns
	if !all && !in.hasPartners {
		return
	}
	in.news = in.news || f.runs == watchedRuns
	for _, move := range moves {
		f.moves = in.digester.fold(f.moves, uint64(move))
	}
	for _, w := range f.inputs {
		if all || w.varies {
			in.read(w)
		}
	}
}

// observeEvaluation lets partners compare a batch that is not trained on.
func (in *inputs) observeEvaluation(f *feed) {
	for _, w := range f.inputs {
		if in.hasPartners && (w.varies || w.first == nil) && w.Spec.Check(w.Value()) == nil {
			w.history = in.digester.fold(w.history, uint64(in.digester.of(w.Value())))
		}
	}
}

func (in *inputs) read(w *watched) {
	value := w.Value()
	if w.Spec.Check(value) != nil { // this run has no use for it
		return
	}
	digest := in.digester.of(value)
	if w.first == nil {
		w.first, w.digest = value, digest
	}
	if digest != w.digest && !w.varies {
		w.varies, in.news = true, true
	}
	w.rebound = w.rebound || value != w.first
	w.digest, w.history = digest, in.digester.fold(w.history, uint64(digest))
}

// history returns one digest of all that the graphs have been fed, as far as it was read.
func (in *inputs) history() (sum uint32) {
	for _, f := range in.feeds {
		sum = in.digester.fold(sum, uint64(f.moves))
	}
	for _, w := range in.all {
		sum = in.digester.fold(sum, uint64(w.history))
	}
	return sum
}

// isBatch reports whether the input's changes show that the program feeds new
// data. A scalar is more likely a rate, and a target of Set is the graph's own state.
func (w *watched) isBatch() bool { return w.varies && !w.written && prim.Count(w.Spec.Shape) > 1 }

// isFixed reports whether the program has left the input alone so far.
func (w *watched) isFixed() bool { return !w.declared && !w.written && !w.varies && !w.rebound }

func (f *feed) hasBatches() bool { return slices.ContainsFunc(f.inputs, (*watched).isBatch) }

// checkTwins refuses an unlisted weight that an added graph has drawn anew, once
// that graph has run often enough to tell.
func (in *inputs) checkTwins(f *feed) error {
	first := in.feeds[0]
	if f == first || f.runs != watchedRuns || !f.hasBatches() {
		return nil
	}
	for _, w := range f.inputs {
		for _, twin := range first.inputs {
			alike := w.Name == twin.Name && w.Spec.Shape.Eq(twin.Spec.Shape) && w.preset && twin.preset
			if alike && w.isFixed() && twin.isFixed() && twin.Spec.Check(twin.Value()) == nil && in.digester.of(twin.Value()) != w.digest {
				return fmt.Errorf("the input %q stays fixed while the batches change, and has another value in each graph, so they are different models; "+
					"if it is a weight, name it in WithFrozen, and if it is data, in WithData", w.Name)
			}
		}
	}
	return nil
}

// loadable lists the inputs that a file may give a value by name.
func (in *inputs) loadable() (leaves []*importer.Leaf) {
	for _, w := range in.feeds[0].inputs {
		if !w.declared {
			leaves = append(leaves, w.Leaf)
		}
	}
	return leaves
}

// declareWeight notes that a file has given an input its value.
func (in *inputs) declareWeight(leaf *importer.Leaf) {
	for _, w := range in.all {
		w.loaded = w.loaded || w.Leaf == leaf
	}
}

// forget follows a load, which may have changed inputs that the program never feeds.
func (in *inputs) forget() {
	for _, w := range in.all {
		if w.isFixed() {
			w.first = nil
		}
	}
	for _, f := range in.feeds[1:] {
		f.runs = 0
	}
}
