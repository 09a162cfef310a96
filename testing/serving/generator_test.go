package serving

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

const vocabulary, width, longest = 23, 16, 80

// decoder is a small language model, in the styles that a cache must follow.
type decoder struct {
	params             *nn.Params
	learned, padded    bool
	seesAhead, ownRows bool
}

func (d decoder) build(length int) (tokens, logits *G.Node, err error) {
	p := d.params.In(G.NewGraph())
	tokens = G.NewMatrix(p.Graph(), tensor.Int, G.WithShape(1, length), G.WithName("tokens"))
	table := p.Normal("table", 1, vocabulary, width)
	x := must(nn.Embedding(tokens, table))
	switch {
	case d.learned:
		x = must(nn.Add(x, must(nn.Embedding(must(nn.Positions(tokens)), p.Normal("positions", 1, longest, width)))))
	case d.ownRows:
		x = must(nn.Add(x, must(nn.Slice(p.Normal("positions", 0.02, longest, width), 0, 0, length))))
	}
	opts := nn.AttentionOptions{Causal: !d.seesAhead, Dropout: 0.5}
	if d.padded {
		opts.Mask = tokens
	}
	for layer := range 2 {
		linear := func(name string, x *G.Node, out int) *G.Node {
			return must(nn.Linear(x, p.Normal(fmt.Sprint(layer, name), 0.3, out, width), nil))
		}
		h := must(nn.RMSNorm(x, nil, 1e-5))
		q, k, v := must(nn.SplitHeads(linear("q", h, width), 4)), must(nn.SplitHeads(linear("k", h, width/2), 2)), must(nn.SplitHeads(linear("v", h, width/2), 2))
		if !d.learned {
			q, k = must(nn.Rotary(q, 100)), must(nn.Rotary(k, 100))
		}
		x = must(G.Add(x, linear("o", must(nn.MergeHeads(must(nn.Attention(q, k, v, opts)))), width)))
		x = must(G.Add(x, must(G.Tanh(linear("up", x, width)))))
	}
	logits, err = nn.Linear(x, p.Normal("head", 0.3, vocabulary, width), nil)
	return tokens, logits, err
}

// uncached returns the logits after every token, from one graph of them all.
func (d decoder) uncached(t *testing.T, tokens []int) [][]float64 {
	t.Helper()
	input, logits, _ := d.build(len(tokens))
	all := predict(t, predictor(t, input, logits, nil), tensor.New(tensor.WithShape(1, len(tokens)), tensor.WithBacking(slices.Clone(tokens))))
	return slices.Collect(slices.Chunk(all, vocabulary))
}

func (d decoder) generator(t *testing.T) *ddp.Generator {
	t.Helper()
	g, err := ddp.NewGenerator(d.build, longest, nil, ddp.WithThreads(1))
	noError(t, err)
	t.Cleanup(func() { noError(t, g.Close()) })
	return g
}

func newParams(dtype tensor.Dtype, seed uint64) *nn.Params {
	return nn.NewParams(G.NewGraph(), dtype, seed)
}

func TestTheCacheChangesNoLogit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for dtype, tolerance := range map[tensor.Dtype]float64{tensor.Float32: 1e-4, tensor.Float64: 1e-12} {
		for name, d := range map[string]decoder{"rotary": {}, "learned positions": {learned: true}, "padding": {padded: true}} {
			d.params = newParams(dtype, 1)
			tokens := make([]int, longest)
			for i := range tokens {
				tokens[i] = random.IntN(vocabulary) * min(1, random.IntN(6))
			}
			want, g := d.uncached(t, tokens), d.generator(t)
			for _, most := range []int{1, 4, 40, 200} {
				for s := g.NewSequence(); s.Len() < longest; {
					got, err := s.Append(tokens[s.Len():min(longest, s.Len()+1+random.IntN(most))]...)
					noError(t, err)
					wantClose(t, fmt.Sprintf("%s in %v, after %d tokens", name, dtype, s.Len()), got, want[s.Len()-1], tolerance)
				}
			}
		}
	}
}

func TestGreedyFromManyGoroutines(t *testing.T) {
	d := decoder{params: newParams(tensor.Float64, 1)}
	g := d.generator(t)
	made := make([][]int, 6)
	var running sync.WaitGroup
	for i := range made {
		running.Go(func() {
			var err error
			if made[i], err = g.Greedy([]int{3, i, 5}, 40); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	for i, tokens := range made {
		for j, logits := range d.uncached(t, append([]int{3, i, 5}, tokens...))[2:42] {
			if want := slices.Index(logits, slices.Max(logits)); tokens[j] != want {
				t.Fatalf("token %d of sequence %d is %d, want %d", j, i, tokens[j], want)
			}
		}
	}
	stop := made[0][7]
	got, err := g.Greedy([]int{3, 0, 5}, 40, stop)
	if want := made[0][:slices.Index(made[0], stop)+1]; err != nil || !slices.Equal(got, want) {
		t.Errorf("with a stop it gives %v and %v, want %v", got, err, want)
	}
}

func TestModelsThatACacheCannotFollowAreRefused(t *testing.T) {
	for _, d := range []decoder{{seesAhead: true}, {ownRows: true}} {
		d.params = newParams(tensor.Float32, 1)
		_, err := ddp.NewGenerator(d.build, longest, nil)
		wantError(t, err, "nn.Positions")
	}
	d := decoder{params: newParams(tensor.Float32, 1)}
	_, err := ddp.NewGenerator(func(int) (_, _ *G.Node, _ error) { return d.build(4) }, longest, nil)
	wantError(t, err, "[1 4]", "[1, 1]")
}

func TestBadTokensLeaveASequenceAsItWas(t *testing.T) {
	d := decoder{params: newParams(tensor.Float64, 1)}
	g := d.generator(t)
	s := g.NewSequence()
	_, err := s.Append(1, 2)
	noError(t, err)
	for mention, tokens := range map[string][]int{"at least one": nil, "index 23": {1, 1, 1, vocabulary}, "length of 80": make([]int, longest-1)} {
		_, err = s.Append(tokens...)
		wantError(t, err, mention)
	}
	got, err := s.Append(3)
	noError(t, err)
	wantClose(t, "the logits", got, d.uncached(t, []int{1, 2, 3})[2], 1e-12)
	_, err = g.Greedy([]int{1, 2}, longest)
	wantError(t, err, "length of 80")
	noError(t, g.Close())
	_, err = s.Append(4)
	wantError(t, err, "closed")
}

func TestALengthPastTheTableOfPositionsFailsThere(t *testing.T) {
	g, err := ddp.NewGenerator(decoder{params: newParams(tensor.Float32, 1), learned: true}.build, 2*longest, nil)
	noError(t, err)
	defer g.Close()
	s := g.NewSequence()
	_, err = s.Append(make([]int, longest)...)
	noError(t, err)
	_, err = s.Append(1)
	wantError(t, err, "index 80", "0 to 79")
}

func TestASequenceKeepsItsWeightsThroughALoad(t *testing.T) {
	old, other := decoder{params: newParams(tensor.Float64, 1)}, decoder{params: newParams(tensor.Float64, 2)}
	g := old.generator(t)
	begun := g.NewSequence()
	_, err := begun.Append(1, 2, 3, 4)
	noError(t, err)

	_, logits, _ := other.build(4)
	params := slices.DeleteFunc(logits.Graph().Inputs(), func(n *G.Node) bool { return n.Dtype() == tensor.Int })
	noError(t, g.Load(machine(t, must(G.Sum(logits)), params).Weights()))

	got, err := g.NewSequence().Append(1, 2, 3, 4, 5)
	noError(t, err)
	wantClose(t, "a new sequence's logits", got, other.uncached(t, []int{1, 2, 3, 4, 5})[4], 1e-12)
	got, err = begun.Append(5)
	noError(t, err)
	wantClose(t, "the old sequence's logits", got, old.uncached(t, []int{1, 2, 3, 4, 5})[4], 1e-12)
}
