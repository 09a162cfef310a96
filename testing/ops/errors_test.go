package ops

import (
	"errors"
	"math"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func wantError(t *testing.T, err error, mentions ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one that mentions %q", mentions)
	}
	for _, word := range mentions {
		if !strings.Contains(strings.ToLower(err.Error()), strings.ToLower(word)) {
			t.Errorf("error %q does not mention %q", err, word)
		}
	}
}

// request is a good call of NewMachine, for a test to spoil.
type request struct {
	g             *G.ExprGraph
	w, x, product *G.Node
	cost          *G.Node
	params        G.Nodes
	opts          []ddp.Option
}

func newRequest() *request {
	r := &request{g: G.NewGraph()}
	r.w, r.x = vector(r.g, "weight", 1, 2), vector(r.g, "batch", 3, 4)
	r.product = must(G.HadamardProd(r.w, r.x))
	r.cost = must(G.Sum(r.product))
	r.params, r.opts = G.Nodes{r.w}, []ddp.Option{ddp.WithLoss(r.cost)}
	return r
}

func TestNewMachineRefusesBadInput(t *testing.T) {
	with := func(opts ...ddp.Option) func(*request) {
		return func(r *request) { r.opts = append(r.opts, opts...) }
	}
	also := func(param func(*request) *G.Node) func(*request) {
		return func(r *request) { r.params = append(r.params, param(r)) }
	}
	stranger := vector(G.NewGraph(), "stranger", 1, 2)
	for name, c := range map[string]struct {
		spoil   func(*request)
		mention string
	}{
		"no gradients":          {func(r *request) { r.opts = nil }, "Grad"},
		"no graph":              {func(r *request) { r.g = nil }, "graph"},
		"no parameters":         {func(r *request) { r.params = nil }, "param"},
		"a nil parameter":       {also(func(*request) *G.Node { return nil }), "nil"},
		"a parameter twice":     {also(func(r *request) *G.Node { return r.w }), "weight"},
		"merged parameters":     {also(func(r *request) *G.Node { return vector(r.g, "weight", 5, 6) }), "weight"},
		"a foreign parameter":   {also(func(*request) *G.Node { return stranger }), "stranger"},
		"an op as a parameter":  {also(func(r *request) *G.Node { return r.product }), "⊙"},
		"an integer parameter":  {also(func(r *request) *G.Node { return integers(r.g, "counts", []int{1, 2}, 2) }), "counts"},
		"an unset parameter":    {also(func(r *request) *G.Node { return G.NewScalar(r.g, tensor.Float64, G.WithName("unset")) }), "unset"},
		"a loss of many values": {func(r *request) { r.opts = []ddp.Option{ddp.WithLoss(r.product)} }, "scalar"},
		"a nil loss":            {func(r *request) { r.opts = []ddp.Option{ddp.WithLoss(nil)} }, "loss"},
		"a foreign loss":        {func(r *request) { r.opts = []ddp.Option{ddp.WithLoss(must(G.Sum(stranger)))} }, "graph"},
		"a foreign kept node":   {with(ddp.Keep(stranger)), "stranger"},
		"a foreign frozen node": {with(ddp.WithFrozen(stranger)), "stranger"},
		"a frozen parameter":    {func(r *request) { r.opts = append(r.opts, ddp.WithFrozen(r.w)) }, "weight"},
		"an ignored input":      {func(r *request) { r.opts = append(r.opts, ddp.WithIgnored(r.x)) }, "batch"},
		"a negative cap":        {with(ddp.WithBucketCap(-5)), "-5"},
		"a first cap above all": {with(ddp.WithBucketCap(100), ddp.WithFirstBucketCap(200)), "200"},
		"a cap and groups":      {with(ddp.WithBucketCap(100), ddp.WithBuckets([]string{"weight"})), "WithBuckets"},
		"an unmatched group":    {with(ddp.WithBuckets([]string{"weight"}, []string{"missing"})), "missing"},
		"overlapping groups":    {with(ddp.WithBuckets([]string{"wei"}, []string{"weig"})), "weight"},
		"a negative budget":     {with(ddp.WithMemoryBudget(-1)), "budget"},
		"a NaN norm":            {with(ddp.WithClipNorm(math.NaN())), "NaN"},
		"negative threads":      {with(ddp.WithThreads(-2)), "-2"},
		"an unknown device":     {with(ddp.WithDevice("abacus")), "abacus"},
		"unknown compression":   {with(ddp.WithCompression("zip")), "zip"},
		"unknown sharding":      {with(ddp.WithSharding("halves")), "halves"},
		"PowerSGD of rank 0":    {with(ddp.WithPowerSGD(0, 0)), "PowerSGD"},
		"two compressions":      {with(ddp.WithPowerSGD(1, 0), ddp.WithCompression(ddp.Float16)), "PowerSGD"},
		"a foreign solver":      {with(ddp.WithOptimizer(G.NewBarzilaiBorweinSolver())), "optim"},
		"shards with no update": {with(ddp.WithSharding(ddp.ShardParams)), "WithOptimizer"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRequest()
			c.spoil(r)
			vm, err := ddp.NewMachine(r.g, r.params, r.opts...)
			if err == nil {
				vm.Close()
			}
			wantError(t, err, c.mention)
			wantValue(t, "the weight", r.w.Value(), 1, 2)
		})
	}
}

func TestMalformedRank(t *testing.T) {
	group, err := allreduce.Default()
	noError(t, err)
	noError(t, group.Close()) // so that the environment is read again
	t.Setenv("RANK", "first")
	t.Setenv("WORLD_SIZE", "1")
	r := newRequest()
	_, err = ddp.NewMachine(r.g, r.params, r.opts...)
	wantError(t, err, "RANK", "first")
}

func TestBadInputFailsOneRunOnly(t *testing.T) {
	g := G.NewGraph()
	w := array{[]int{3, 2}, []float64{1, 2, 3, 4, 5, 6}}.leaf(g, tensor.Float64, "w")
	x := G.NewMatrix(g, tensor.Float64, G.WithShape(2, 2), G.WithName("batch"))
	scale, tokens := G.NodeFromAny(g, 1.0, G.WithName("scale")), integers(g, "tokens", []int{0, 2}, 2)
	vm := newMachine(t, G.Nodes{w}, ddp.WithLoss(must(G.Mul(dot(must(G.ByIndices(w, tokens, 0)), x), scale))))
	refused := func(mentions ...string) {
		t.Helper()
		wantError(t, vm.RunAll(), mentions...)
		vm.Reset()
	}
	refused("batch", "Let")

	batch := zoo.Fill(tensor.Float64, func(i int) float64 { return float64(i + 1) }, 2, 2)
	noError(t, G.Let(x, batch))
	noError(t, batch.Reshape(4))
	refused("batch", "shape")
	noError(t, batch.Reshape(2, 2))

	noError(t, G.Let(scale, float32(1))) // Let checks neither the type nor the shape of a Go number
	refused("scale", "float32")
	noError(t, G.Let(scale, 1.0))

	for index, text := range map[int]string{3: "3", -1: "-1"} {
		tokens.Value().Data().([]int)[1] = index
		refused("index", text)
	}
	tokens.Value().Data().([]int)[1] = 2

	run(t, vm)
	takeGrad(t, w, 1, 2, 0, 0, 3, 4)
}

func TestFailingUserOps(t *testing.T) {
	broken := errors.New("out of order")
	for name, fail := range map[string]func() error{"error": func() error { return broken }, "panic": func() error { panic(broken) }} {
		for _, pass := range []string{"forward", "backward"} {
			t.Run(name+" in the "+pass, func(t *testing.T) {
				slope := &zoo.Op{Name: "backward", Inputs: 1, Element: func([]float64) float64 { return 2 }}
				double := &zoo.Op{Name: "forward", Inputs: 1, Element: func(x []float64) float64 { return 2 * x[0] }, Slopes: []*zoo.Op{slope}}
				w := vector(G.NewGraph(), "w", 1, 2)
				grad(t, must(G.Sum(must(G.ApplyOp(double, w)))), w)
				vm := newMachine(t, G.Nodes{w})
				map[string]*zoo.Op{"forward": double, "backward": slope}[pass].Before = fail
				err := vm.RunAll()
				wantError(t, err, pass, "out of order")
				if name == "error" && !errors.Is(err, broken) {
					t.Errorf("%v does not wrap the op's error", err)
				}
			})
		}
	}
}

func TestClosedMachineRefusesToRun(t *testing.T) {
	r := newRequest()
	vm := newMachine(t, r.params, r.opts...)
	run(t, vm)
	noError(t, vm.Close())
	wantError(t, vm.RunAll(), "closed")
	wantValue(t, "the weight after Close", r.w.Value(), 1, 2)
	takeGrad(t, r.w, 3, 4)
}
