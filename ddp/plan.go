package ddp

import (
	"fmt"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/split"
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
	// the host for a solver outside the plan and for fallback ops. Compute is at
	// the pace of the slowest rank.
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
// rank, for a fraction of a second.
func (m *Machine) Plan() *Plan { return describe(m.inside().Planning()) }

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
	c := configure(params, opts)
	c.Require(cluster.World > 0, "the cluster has %d ranks, and must have 1 or more", cluster.World)
	c.Require(cluster.BitsPerSecond > 0 || cluster.World == 1, "the link's speed is %v bits a second, and must be above 0", cluster.BitsPerSecond)
	c.Require(cluster.Latency >= 0, "the link's latency is negative: %v", cluster.Latency)
	planning, err := engine.Simulate(g, c, cluster.World, cluster.BitsPerSecond, cluster.Latency.Seconds())
	if err != nil {
		return nil, fmt.Errorf("ddp: %w", err)
	}
	return describe(planning), nil
}
