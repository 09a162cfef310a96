package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile/bucketing"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/program"
)

// Meter is what planning needs of the machine and of the job.
type Meter interface {
	// Time adds the times of the instructions to the costs.
	Time(p program.Program, costs *cost.Model) error
	// Agree replaces each number with one that all ranks share.
	Agree(what string, numbers ...*float64) error
}

// Plan chooses the cuts, fixes the layout, and returns the first graph's training
// step. costs has the links, on which the ranks must agree already.
func (c *Compiler) Plan(meter Meter, costs *cost.Model, compressed bool) (*Program, error) {
	if err := c.findTables(meter); err != nil {
		return nil, err
	}
	policy := c.policy()
	_, byCost := policy.(bucketing.Cost)
	if byCost || c.updatesEarly() {
		if err := meter.Time(append(c.dense(), c.sampleUpdate()), costs); err != nil {
			return nil, err
		}
	}
	backward := c.backward(costs)
	numbers := []*float64{&backward.End, &backward.AfterPerByte}
	for i := range backward.Gradients {
		numbers = append(numbers, &backward.Gradients[i].Ready)
	}
	if err := meter.Agree("measured costs", numbers...); err != nil {
		return nil, err
	}
	cuts, err := policy.Cut(backward)
	if err != nil {
		return nil, err
	}
	c.layOut(cuts, backward)
	return c.train(c.base, compressed)
}

// policy returns the user's, or the default.
func (c *Compiler) policy() bucketing.Policy {
	onWire := c.Bytes() / c.DType.Size() * c.Wire.Size()
	switch {
	case c.Policy != nil:
		return c.Policy
	case c.Serial || c.Scopes[program.World].Size == 1:
		return bucketing.Single{}
	case c.Sharding == distribute.ShardParams: // a few whole buckets are in memory at once
		return bucketing.Cost{MaxBytes: max(1, onWire/32), Whole: true}
	case c.Sharding == distribute.ShardOptimizer: // a bucket's weights are awaited whole, at their first use in the next step
		return bucketing.Cost{MaxBytes: onWire / 16}
	}
	return bucketing.Cost{Whole: c.LowRank > 0} // PowerSGD works on whole matrices
}

// updatesEarly reports whether some buckets are updated while others are on the wire.
func (c *Compiler) updatesEarly() bool {
	return c.Scopes[program.World].Size > 1 && !c.Serial && c.Optimizer && c.CheckFinite &&
		c.Sharding == distribute.ShardNone && c.ClipNorm == 0 && c.LowRank == 0
}

// findTables marks the parameters that are lazy, and those whose gradients travel by rows.
func (c *Compiler) findTables(meter Meter) error {
	// A smaller gradient is sent sooner than the ranks can tell each other their rows.
	const smallest = 256 << 10
	lookups, counts := distribute.FindLookups(c.base), make([]float64, len(c.Params))
	var numbers []*float64
	for i, p := range c.Params {
		found := lookups[p.Port.Gradient]
		p.Width, p.Lazy, counts[i] = found.Width, c.model.Lazy && found.Width > 0, float64(found.Count)
		numbers = append(numbers, &counts[i])
	}
	if err := meter.Agree("lookups in tables", numbers...); err != nil { // the ranks' batches may differ in size
		return err
	}
	if !c.HostMemory || c.Sharding != distribute.ShardNone || !c.Optimizer && c.Scopes[program.World].Size == 1 {
		return nil
	}
	for i, p := range c.Params {
		if p.Width == 0 || p.Ignored {
			continue
		}
		fewRows := 2*int(counts[i])*c.Scopes[program.Replicas].Size <= p.Len()/p.Width
		if p.Lazy || fewRows && p.Port.Buffer.Bytes() >= smallest {
			p.Lookups = max(1, int(counts[i]))
		}
	}
	return nil
}

// dense returns the base program without what clears and fills the gradients that will be kept by rows.
func (c *Compiler) dense() program.Program {
	byRows := map[*program.Buffer]bool{}
	for _, p := range c.Params {
		byRows[p.Port.Gradient] = p.ByRows()
	}
	return slices.DeleteFunc(slices.Clone(c.base), func(in *program.Instr) bool { return len(in.Out) > 0 && byRows[in.Out[0].Buffer] })
}

// Compute returns how long this rank's forward and backward passes take.
func (c *Compiler) Compute(costs *cost.Model) (seconds float64) {
	for _, in := range c.dense() {
		seconds += costs.Instr(in)
	}
	return seconds
}

// sampleUpdate returns an update of a typical size.
func (c *Compiler) sampleUpdate() *program.Instr {
	n := min(1<<18, c.Bytes()/c.DType.Size())
	vector := program.Contiguous(&program.Buffer{DType: c.DType, Len: n}, 0, n)
	return &program.Instr{
		Op: program.Update, In: []program.Operand{vector, vector.Slice(0, 0, 1, 1, 0)},
		Out: slices.Repeat([]program.Operand{vector}, 1+c.Moments),
	}
}

// backward plays the base program under a cost model. Its gradients match Params.
func (c *Compiler) backward(costs *cost.Model) bucketing.Backward {
	b, instrs := bucketing.Backward{Links: costs.Links, Layers: c.layers()}, c.dense()
	ends := make([]float64, len(instrs))
	for i, in := range instrs {
		b.End += costs.Instr(in)
		ends[i] = b.End
	}
	last := distribute.LastWrites(instrs)
	for _, p := range c.Params {
		g := bucketing.Gradient{Name: p.Name, Size: p.Port.Buffer.Bytes(), Scope: p.Scope()}
		if p.Divided {
			g.Size *= c.Scopes[program.Partners].Size
		}
		if !p.ByRows() {
			g.Bytes = p.Len() * c.Wire.Size()
		}
		if at, reached := last[p.Port.Gradient]; reached {
			g.Ready = ends[at]
		}
		b.Gradients = append(b.Gradients, g)
	}
	for _, i := range c.unreached() { // as in split.Graph, they count nothing towards a cap
		b.Gradients[i].Size = 0
	}
	if c.Optimizer {
		update := c.sampleUpdate()
		b.AfterPerByte = costs.Instr(update) / float64(update.In[0].Count()*c.Wire.Size())
	}
	return b
}

// layers returns the model's, with the parameters that no loss reaches in the first.
func (c *Compiler) layers() [][]int {
	layers := slices.Clone(c.model.Layers)
	layers[0] = slices.Concat(layers[0], c.unreached())
	return layers
}

func (c *Compiler) unreached() (indices []int) {
	reached := make([]bool, len(c.Params))
	for _, i := range slices.Concat(c.model.Layers...) {
		reached[i] = true
	}
	for i, p := range c.Params {
		if !reached[i] && !p.Ignored {
			indices = append(indices, i)
		}
	}
	return indices
}

// layOut derives the buckets, their pieces and their order from the cuts.
func (c *Compiler) layOut(cuts bucketing.Cuts, backward bucketing.Backward) {
	params, ready := make([][]*distribute.Param, len(cuts.Subgraphs)), map[*distribute.Param]float64{}
	for i, subgraph := range cuts.Subgraphs {
		for _, g := range subgraph.Gradients {
			params[i], ready[c.Params[g]] = append(params[i], c.Params[g]), backward.Gradients[g].Ready
		}
	}
	c.Subgraphs, c.Layout = cuts.Subgraphs, distribute.NewLayout(c.Config, c.Params, params, cuts.Piece/c.Wire.Size())
	if !c.updatesEarly() {
		return
	}
	sent := make([]bucketing.Gradient, len(c.Layout.Buckets))
	for i, b := range c.Layout.Buckets {
		sent[i] = bucketing.Gradient{Bytes: (b.Hi - b.Lo) * c.Wire.Size(), Scope: b.Scope}
		for _, p := range b.Params {
			sent[i].Ready = max(sent[i].Ready, ready[p])
		}
	}
	c.Layout.Deferred = backward.Deferred(sent)
}
