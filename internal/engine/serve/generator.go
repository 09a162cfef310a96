package serve

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// Model builds a language model's graph for one sequence of the given length.
type Model func(length int) (tokens, logits *gorgonia.Node, err error)

// chunk is how many tokens of a prompt are taken in at once: enough rows for
// the products to outlast the reading of their weights.
const chunk = 32

// Generator continues sequences, each with a cache of its own.
type Generator struct {
	pool      *pool
	turns     *turns
	maxLength int
	caches    []*ir.Port
	// decode gives the logits after one token, and prefill only fills the cache for
	// a chunk. uncached gives a chunk's logits as training does, to check the two.
	decode, prefill, uncached *pass
}

// pass is a program for a number of tokens.
type pass struct {
	*compiled
	tokens            array
	positions, logits *ir.Port
	// unwanted are outputs that only keep the cache's writes in the program.
	unwanted []*ir.Port
}

// NewGenerator compiles the model for one token and for a chunk.
func NewGenerator(build Model, maxLength int, source state.Source, config Config) (*Generator, error) {
	if build == nil || maxLength < 2 {
		return nil, fmt.Errorf("it needs a model, and a length of at least 2, not %d", maxLength)
	}
	one, err := analyse(build, 1, nil)
	if err != nil {
		return nil, err
	}
	many, err := analyse(build, min(chunk, maxLength), one)
	if err != nil {
		return nil, err
	}
	g := &Generator{maxLength: maxLength}
	if g.pool, err = newPool(config); err != nil {
		return nil, err
	}
	g.pool.warn(many)
	d := newDraft()
	if err := g.compile(one, many, d); err != nil {
		return nil, err
	}
	g.turns = turnsOf(one, many)
	if g.pool.latest, err = d.next(source, d.missing); err != nil {
		return nil, err
	}
	if err := g.check(g.pool.latest); err != nil {
		return nil, errors.Join(err, g.pool.close())
	}
	runtime.AddCleanup(g, func(dropped *pool) { _ = dropped.close() }, g.pool)
	return g, nil
}

func analyse(build Model, length int, base *importer.Model) (*importer.Model, error) {
	tokens, logits, err := build(length)
	if err != nil {
		return nil, fmt.Errorf("building the model for %d tokens: %w", length, err)
	}
	model, err := importer.AnalyseForward(gorgonia.Nodes{tokens}, gorgonia.Nodes{logits}, base)
	if err != nil {
		return nil, fmt.Errorf("the model for %d tokens: %w", length, err)
	}
	in, out := model.Inputs[0].Port, model.Results[0].Port
	if in.Buffer.DType != prim.Int64 || in.Buffer.Len != length || !out.Buffer.DType.IsFloat() ||
		len(out.Shape) == 0 || out.Buffer.Len != length*out.Shape[len(out.Shape)-1] {
		return nil, fmt.Errorf("for a length of %d, the model takes %v%v and gives %v%v; it must take tensor.Int [1, %[1]d], and give floats [1, %[1]d, vocabulary]",
			length, tokens.Dtype(), in.Shape, logits.Dtype(), out.Shape)
	}
	return model, nil
}

func (g *Generator) compile(one, many *importer.Model, d *draft) error {
	capacity := g.maxLength + many.Inputs[0].Port.Buffer.Len // a last chunk is padded
	class := program.External
	if !g.pool.traits.HostMemory { // or every run would copy the caches back
		class = program.State
	}
	build := func(model *importer.Model, cached, logits bool) (*pass, error) {
		p := &pass{positions: ir.NewPort("positions", prim.Int64, model.Inputs[0].Port.Buffer.Len), logits: model.Results[0].Port}
		var graph *ir.Graph
		var err error
		if cached {
			before := &past{caches: &g.caches, class: class, capacity: capacity, slot: model.Slots(), positions: p.positions}
			graph, err = model.ImportForward(before, func(b *ir.Builder) bool {
				if !logits {
					p.unwanted = before.keepWrites(b)
				}
				return logits
			})
			err = errors.Join(before.err, err)
		} else {
			graph, err = model.ImportForward(nil, nil)
		}
		if err != nil {
			return nil, err
		}
		d.add(model, graph, model == one)
		p.tokens = arrayOf(model.Inputs[0])
		p.compiled, err = g.pool.compile(model, graph)
		return p, err
	}
	var errs [3]error
	g.decode, errs[0] = build(one, true, true)
	g.prefill, errs[1] = build(many, true, false)
	g.uncached, errs[2] = build(many, false, true)
	return cmp.Or(errs[:]...)
}

// check refuses a model that gives other logits through the cache than without.
// Only causal attention, Rotary and Positions know of the tokens before a step's
// own, and whatever else looks at them would otherwise be silently wrong.
func (g *Generator) check(weights *snapshot) error {
	length, vocabulary := g.uncached.positions.Buffer.Len, g.decode.logits.Buffer.Len
	limit := vocabulary
	for _, r := range g.decode.tokens.ranges {
		limit = min(limit, r.Limit)
	}
	tokens := make([]int, length)
	for i := range tokens {
		tokens[i] = int(prim.Bits(1, uint64(i)) % uint64(limit))
	}
	// The uncached program packs weights that no other does, so it gets packs to throw away.
	trial := *weights
	trial.packed = new(cpu.PackedWeights)
	logits := make([]byte, g.uncached.logits.Buffer.Bytes())
	if err := g.run(&trial, func(w *worker, seed uint64) error { return g.uncached.run(w, tokens, 0, logits, seed) }); err != nil {
		return err
	}
	want := g.uncached.floats(logits)
	// A first token, a padded chunk, and a step after it.
	s := g.newSequence(weights)
	for _, end := range []int{1, max(2, length-1), length} {
		if end == s.length {
			continue
		}
		got, err := s.Append(tokens[s.length:end])
		if err != nil {
			return err
		}
		if apart := distance(got, want[(end-1)*vocabulary:][:vocabulary]); !(apart < 1e-3) {
			return fmt.Errorf("the logits after %d tokens differ by %.2g of their range with a cache and without; either a weight is not finite, or the "+
				"model looks at other positions by some means other than nn.Attention with Causal, nn.Rotary and nn.Positions", end, apart)
		}
	}
	return nil
}

// distance is the largest difference, as a share of the range of want. Logits of
// -Inf, for tokens that the model rules out, need only be equal.
func distance(got, want []float64) (apart float64) {
	finite := slices.DeleteFunc(slices.Clone(want), func(x float64) bool { return math.IsInf(x, -1) })
	for i, x := range want {
		if got[i] != x {
			apart = max(apart, math.Abs(got[i]-x))
		}
	}
	if apart == 0 || len(finite) == 0 {
		return apart
	}
	low, high := slices.Min(finite), slices.Max(finite)
	return apart / max(high-low, 0.01*math.Abs(high))
}

func (g *Generator) run(weights *snapshot, body func(w *worker, seed uint64) error) error {
	defer runtime.KeepAlive(g)
	return g.turns.take(func() error { return g.pool.with(weights, body) })
}

// run takes in tokens that follow so many others. logits is filled if the pass gives any.
func (p *pass) run(w *worker, tokens []int, before int, logits []byte, seed uint64) error {
	length := p.positions.Buffer.Len
	ids, positions := make([]int64, length), make([]int64, length)
	for i := range ids { // padding repeats the last token, and later ones overwrite its keys
		last := min(i, len(tokens)-1)
		ids[i], positions[i] = int64(tokens[last]), int64(before+last)
	}
	outputs := []binding{{p.logits.Buffer, logits}}
	for _, port := range p.unwanted {
		outputs = append(outputs, binding{port.Buffer, make([]byte, port.Buffer.Bytes())})
	}
	if logits == nil {
		outputs = outputs[1:]
	}
	return w.run(p.compiled, []binding{{p.tokens.port.Buffer, prim.Bytes(ids)}, {p.positions.Buffer, prim.Bytes(positions)}}, outputs, before, seed)
}

func (p *pass) floats(logits []byte) []float64 {
	result := make([]float64, p.logits.Buffer.Len)
	for i := range result {
		result[i] = p.logits.Buffer.DType.Get(logits, i)
	}
	return result
}

// Load replaces the weights for later sequences. If it fails, nothing changes.
func (g *Generator) Load(source state.Source) error {
	if source == nil {
		return errNoSource
	}
	return g.pool.replace(func(s *snapshot) (*snapshot, error) {
		next, err := s.next(source, nil)
		if err != nil {
			return nil, err
		}
		return next, g.check(next)
	})
}

// Close frees the weights and the devices.
func (g *Generator) Close() error { return g.pool.close() }
