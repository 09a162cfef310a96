package bucketing

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// ofGradients makes a layer of each gradient. They are given in the order that they are ready.
func ofGradients(end float64, link cost.Link, gradients ...Gradient) Backward {
	b := Backward{End: end, Gradients: gradients}
	b.Links[0] = link
	for i := range slices.Backward(gradients) {
		b.Layers = append(b.Layers, []int{i})
	}
	return b
}

// fourLayers has a bias and then a weight of 4 MB become ready every 5 ms.
func fourLayers(link cost.Link) Backward {
	var gradients []Gradient
	for layer := range 4 {
		ready := 0.005 * float64(layer+1)
		gradients = append(gradients,
			Gradient{Name: fmt.Sprint("b", 3-layer), Size: 4e3, Bytes: 4e3, Ready: ready - 0.004},
			Gradient{Name: fmt.Sprint("w", 3-layer), Size: 4e6, Bytes: 4e6, Ready: ready})
	}
	b := ofGradients(0.020, link, gradients...)
	b.AfterPerByte = 0.4e-9
	return b
}

func cut(t *testing.T, policy Policy, b Backward) string {
	t.Helper()
	cuts, err := policy.Cut(b)
	if err != nil {
		return err.Error()
	}
	var parts []string
	var layers []int
	for _, s := range cuts.Subgraphs {
		var names []string
		for _, g := range s.Gradients {
			names = append(names, b.Gradients[g].Name)
		}
		parts, layers = append(parts, strings.Join(names, " ")), append(layers, s.Layers...)
	}
	if _, isPrefixes := policy.(Prefixes); isPrefixes {
		slices.Sort(layers)
	}
	if !slices.Equal(layers, b.span(0, len(b.Layers)).Layers) {
		t.Errorf("%#v takes the layers %v, want each once and in order", policy, layers)
	}
	return strings.Join(parts, " | ")
}

var (
	fast = cost.Link{Latency: 40e-6, PerByte: 8 / 100e9}
	slow = cost.Link{Latency: 40e-6, PerByte: 8 / 0.95e9}
)

func TestPolicies(t *testing.T) {
	for name, c := range map[string]struct {
		policy Policy
		link   cost.Link
		want   string
	}{
		"fast: a bias rides with its weight":            {Cost{}, fast, "w0 b0 | w1 b1 | w2 b2 | w3 b3"},
		"slow: all that queues behind the first merges": {Cost{}, slow, "w0 b0 w1 b1 w2 b2 | w3 b3"},
		"far: one latency outweighs all overlap":        {Cost{}, cost.Link{Latency: 0.1, PerByte: 8 / 100e9}, "w0 b0 w1 b1 w2 b2 w3 b3"},
		"a bound on bytes":                              {Cost{MaxBytes: 5e6}, slow, "w0 b0 | w1 b1 w2 b2 | w3 b3"},
		"single":                                        {Single{}, fast, "w0 b0 w1 b1 w2 b2 w3 b3"},
		"cap":                                           {Cap{Cap: 8e6}, fast, "w0 b0 | w1 b1 w2 b2 | w3 b3"},
		"a bad cap":                                     {Cap{Cap: -1}, fast, "the bucket cap is negative: -1 bytes"},
		"prefixes":                                      {Prefixes{{"b"}, {"w3", "w2"}}, fast, "w0 w1 | b0 b1 b2 b3 | w2 w3"},
		"an idle prefix":                                {Prefixes{{"b", "x"}}, fast, `the bucket prefix "x" matches no synchronised parameter`},
		"groups that overlap": {
			Prefixes{{"w"}, {"w1"}}, fast, `the bucket groups ["w"] and ["w1"] overlap: both match the parameter "w1"`,
		},
	} {
		if got := cut(t, c.policy, fourLayers(c.link)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

// Divided and whole weights alternate under tensor parallelism, which is no reason to cut.
func TestScopesShareASubgraph(t *testing.T) {
	b := fourLayers(slow)
	b.Links[program.World] = slow
	for i := 0; i < len(b.Gradients); i += 2 {
		b.Gradients[i].Scope = program.World
	}
	if got, want := cut(t, Cost{}, b), "w0 b0 w1 b1 w2 b2 | w3 b3"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// atPace returns the loads with compute that takes so many times longer.
func atPace(loads []load, pace float64) []load {
	loads = slices.Clone(loads)
	for i := range loads {
		loads[i].ready *= pace
	}
	return loads
}

// Thousands of small gradients, each ready just after the last, must not add up
// to one late bucket; nor may a slower step find the link idle.
func TestMergingCostsLittleAtAnyDepthAndPace(t *testing.T) {
	const end = 0.1
	random := rand.New(rand.NewPCG(11, 12))
	for trial := range 300 {
		ready := make([]float64, 1+int(math.Pow(5000, random.Float64())))
		for i := range ready {
			ready[i] = end * (1 + 2*random.Float64()) / 3
		}
		slices.Sort(ready)
		gradients, bytes := make([]Gradient, len(ready)), 0
		for i := range gradients {
			gradients[i] = Gradient{Bytes: int(math.Pow(1e6, random.Float64())), Ready: ready[i]}
			bytes += gradients[i].Bytes
		}
		wire := end * math.Pow(10, 2*random.Float64()-1)
		b := ofGradients(end, cost.Link{Latency: 1e-5 * random.Float64(), PerByte: wire / float64(bytes)}, gradients...)
		merged, apart := b.merge(0), b.loads()
		for _, pace := range []float64{1, 1.5, slowest} {
			b.End = pace * end
			if got, unmerged := b.finish(atPace(merged, pace), 0), b.finish(atPace(apart, pace), 0); got > 1.011*unmerged {
				t.Fatalf("trial %d, pace %v: %d gradients land at %v, and as %d buckets at %v", trial, pace, len(apart), unmerged, len(merged), got)
			}
		}
		if len(merged) > 400 {
			t.Fatalf("trial %d: %d gradients make %d buckets", trial, len(apart), len(merged))
		}
	}
}

func TestCutsPiecesOnlyWhereThatGains(t *testing.T) {
	b := fourLayers(slow)
	merged := b.merge(0)
	if cuts, _ := (Cost{}).Cut(b); cuts.Piece == 0 || b.finish(merged, cuts.Piece) > b.finish(merged, 0)-0.003 {
		t.Errorf("pieces of %d bytes hide too little of the update", cuts.Piece)
	}
	if cuts, _ := (Cost{Whole: true}).Cut(b); cuts.Piece != 0 {
		t.Errorf("pieces of %d bytes, where buckets must be whole", cuts.Piece)
	}
	b.AfterPerByte = 0
	if cuts, _ := (Cost{}).Cut(b); cuts.Piece != 0 {
		t.Errorf("pieces of %d bytes with no update to hide", cuts.Piece)
	}
}

// On a slow link nearly all buckets still queue when the backward pass ends. The
// finite check passes only as many as it takes to hide the updates.
func TestDefersOnlyWhatHidesTheUpdates(t *testing.T) {
	sent := make([]Gradient, 20)
	for i := range sent {
		sent[i] = Gradient{Bytes: 1e6, Ready: 1e-5 * float64(i)}
	}
	b := ofGradients(1e-3, slow, sent...)
	for _, updateOverWire := range []float64{0.05, 0.2, 0.4} {
		b.AfterPerByte = updateOverWire * slow.PerByte
		if got, want := b.Deferred(sent), slowest*updateOverWire*20; math.Abs(float64(got)-want) > 1 {
			t.Errorf("updates that take %v of the wire's time defer %d of 20 buckets, want about %.1f", updateOverWire, got, want)
		}
	}
	b.End = 1
	if got := b.Deferred(sent); got != 0 {
		t.Errorf("%d buckets are deferred that would have been sent during the backward pass", got)
	}
}
