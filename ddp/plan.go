package ddp

import (
	"fmt"
	"time"

	"github.com/lockstep/lockstep/internal/arena"
	"github.com/lockstep/lockstep/internal/cost"
	"github.com/lockstep/lockstep/internal/device"
	"github.com/lockstep/lockstep/internal/distribute"
	"github.com/lockstep/lockstep/internal/measure"
	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/schedule"
	"github.com/lockstep/lockstep/split"
	"gorgonia.org/gorgonia"
)

// Plan describes a training step, with predicted times. Printing it gives a table.
type Plan struct {
	World  int
	Device string
	// Subgraphs are the forward graph's cuts, at the bucket caps.
	Subgraphs []split.Subgraph
	// Buckets are the collectives that carry gradients or weights, in the order that they start.
	Buckets []Bucket
	// Step is Compute, plus Exposed communication, plus Copies between a GPU and
	// the host for a solver outside the plan and for fallback ops.
	Step, Compute, Exposed, Copies time.Duration
	// PeakMemory is the bytes of weights, gradients, optimizer state, inputs and
	// temporary values on one rank.
	PeakMemory int64
	Timeline   []Span
}

// Bucket is one collective of a plan.
type Bucket struct {
	// Kind is "all-reduce", "reduce-scatter" or "all-gather".
	Kind string
	// Params names what it carries; a large parameter may span several buckets.
	Params []string
	Bytes  int64
	// Hidden is its time that compute covers, and Exposed what it adds to the step.
	Hidden, Exposed time.Duration
	// Limit says what keeps it from starting earlier.
	Limit string
	// Hoisted and Sunk count the instructions that its start and its wait were moved past.
	Hoisted, Sunk int
}

// Plan returns the machine's plan. The first call times instructions on this
// rank, for a fraction of a second. The caller must not change the result.
func (m *Machine) Plan() *Plan {
	if m.plan == nil {
		// If the device cannot be used, estimates stand in for the measurements.
		if err := m.onDevice(func() error { return m.config.measure(m.device, m.first.step.Program, &m.costs) }); err != nil {
			m.config.logger.Debug().Err(err).Msg("the plan's times are estimates")
		}
		m.plan = describe(m.planner, m.first.step, &m.costs, m.device.Traits())
	}
	return m.plan
}

// Cluster describes ranks that each have a network port of their own.
type Cluster struct {
	World         int
	BitsPerSecond float64
	// Latency is the time that a small message takes one way.
	Latency time.Duration
}

// Simulate returns the plan that NewMachine would make on a cluster, without
// starting it. Compute is timed in this process, as for a rank alone on its host.
func Simulate(g *gorgonia.ExprGraph, params gorgonia.Nodes, cluster Cluster, opts ...Option) (*Plan, error) {
	plan, err := configure(params, opts).simulate(g, cluster)
	if err != nil {
		return nil, fmt.Errorf("ddp: %w", err)
	}
	return plan, nil
}

func (c *config) simulate(g *gorgonia.ExprGraph, cluster Cluster) (*Plan, error) {
	c.require(cluster.World > 0, "the cluster has %d ranks, and must have 1 or more", cluster.World)
	c.require(cluster.BitsPerSecond > 0 || cluster.World == 1, "the link's speed is %v bits a second, and must be above 0", cluster.BitsPerSecond)
	c.require(cluster.Latency >= 0, "the link's latency is negative: %v", cluster.Latency)
	if c.err != nil {
		return nil, c.err
	}
	dev, err := c.openDevice(0, 1)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	dev.Enter()
	defer dev.Leave()
	p, err := c.newPlanner(g, 0, cluster.World, dev.Traits().FusesAttention)
	if err != nil {
		return nil, err
	}
	var costs cost.Model
	for scope, member := range p.Scopes {
		costs.Links[scope] = cost.Network(member.Size, cluster.BitsPerSecond, cluster.Latency.Seconds())
	}
	if err := c.measure(dev, p.Measurable(), &costs); err != nil {
		return nil, err
	}
	if err := p.Bucket(p.Profile(&costs)); err != nil {
		return nil, err
	}
	step, err := p.Train(p.LowRank > 0)
	if err != nil {
		return nil, err
	}
	if err := c.measure(dev, step.Program, &costs); err != nil {
		return nil, err
	}
	return describe(p, step, &costs, dev.Traits()), nil
}

func (c *config) measure(dev device.Device, p program.Program, costs *cost.Model) error {
	rule := prim.Rule{Step: 1}
	if c.optimizer != nil {
		rule = c.optimizer.Rule()
	}
	return measure.Instructions(dev, p, rule, costs)
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func paramNames(bucket *distribute.Bucket) []string {
	names := make([]string, len(bucket.Params))
	for i, param := range bucket.Params {
		names[i] = param.Name
	}
	return names
}

func describe(p *planner.Planner, step planner.Step, costs *cost.Model, traits device.Traits) *Plan {
	predicted := schedule.Predict(step.Program, costs)
	plan := &Plan{
		World: p.Scopes[program.World].Size, Device: traits.Name, Subgraphs: p.Subgraphs,
		Compute: duration(predicted.Compute), Exposed: duration(max(0, predicted.Step-predicted.Compute)), PeakMemory: peakMemory(step.Program),
	}
	if !traits.HostMemory {
		plan.Copies = duration(cost.Copy(copiedBytes(p, step.Program)))
	}
	plan.Step = plan.Compute + plan.Exposed + plan.Copies
	sunk := map[*program.Collective]int{}
	for _, in := range step.Program {
		if in.Op == program.Wait {
			sunk[in.Collective] = step.Moves[in].Distance
		}
	}
	for i, in := range step.Program {
		at := predicted.Intervals[i]
		if in.Op == program.Wait || in.Phase == program.Idle {
			continue
		}
		plan.Timeline = append(plan.Timeline, Span{spanName(in), in.Op == program.Start, duration(at.Start), duration(at.End)})
		if bucket := step.Carries[in.Collective]; bucket != nil {
			exposed, move := predicted.Exposed[in.Collective], step.Moves[in]
			plan.Buckets = append(plan.Buckets, Bucket{
				Kind: in.Collective.Kind.String(), Params: paramNames(bucket), Bytes: int64(cost.Bytes(in)),
				Hidden: duration(max(0, at.End-at.Start-exposed)), Exposed: duration(exposed),
				Limit: limitOf(move, predicted.Queued[in.Collective]), Hoisted: move.Distance, Sunk: sunk[in.Collective],
			})
		}
	}
	if plan.World == 1 { // nothing is sent, but the buckets are laid out all the same
		for _, bucket := range p.Layout.Buckets {
			plan.Buckets = append(plan.Buckets, Bucket{
				Kind: program.AllReduce.String(), Params: paramNames(bucket), Bytes: int64((bucket.Hi - bucket.Lo) * p.Wire.Size()), Limit: "one rank",
			})
		}
	}
	return plan
}

func limitOf(move schedule.Move, queued bool) string {
	switch {
	case move.Limit == "":
		return "overlap is off"
	case queued:
		return "link busy"
	}
	return string(move.Limit)
}

func peakMemory(p program.Program) int64 {
	_, bytes := arena.Place(p)
	counted := map[*program.Buffer]bool{}
	for _, in := range p {
		for operand := range in.Operands() {
			if buffer := operand.Buffer; buffer.Class != program.Temp && !counted[buffer] {
				counted[buffer] = true
				bytes += buffer.Bytes()
			}
		}
	}
	return int64(bytes)
}

// copiedBytes counts what crosses between host and device in a step, other than its inputs.
func copiedBytes(p *planner.Planner, instrs program.Program) (bytes int) {
	if !p.Resident { // weights go up, and gradients come down
		bytes = 2 * p.Bytes()
	}
	for _, in := range instrs {
		for operand := range in.Operands() {
			if in.Op == program.Host {
				bytes += operand.Count() * operand.DType().Size()
			}
		}
	}
	return bytes
}
