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
	World, Hosts int
	Device       string
	// Subgraphs are the cuts that run, in forward order. When the backward pass of
	// one ends, its gradients are sent. Only those of WithBuckets may have gaps.
	Subgraphs []split.Subgraph
	// Buckets are the collectives that carry gradients or weights, in the order that they start.
	Buckets []Bucket
	// Step is Compute, plus Exposed communication, plus Copies between a GPU and
	// the host for a solver outside the plan and for fallback ops. Compute is at
	// the pace of the slowest rank.
	Step, Compute, Exposed, Copies time.Duration
	// Corrected is the number of real steps whose times have corrected the prediction.
	Corrected int
	// PeakMemory is the bytes of weights, gradients, optimizer state, inputs and
	// temporary values on one rank.
	PeakMemory int64
	Timeline   []Span
	// Costliest are the ten kinds of instruction that take the most time, in that order.
	Costliest []Operation
	// Fallbacks are the ops that have no kernel, so that Gorgonia runs them. They are not timed.
	Fallbacks []Operation
}

// Operation is a kind of work, with how often a step does it and how long all of that takes.
type Operation struct {
	Name  string
	Count int
	Time  time.Duration
}

// Bucket is one collective of a plan.
type Bucket struct {
	// Kind is "all-reduce", "reduce-scatter" or "all-gather".
	Kind string
	// Subgraph is the index of the one whose gradients or weights it carries.
	Subgraph int
	// Params names what it carries; a large parameter may span several buckets.
	Params []string
	Bytes  int64
	// ByRows marks a table of which only the rows that some rank looked up are
	// sent. Bytes is then for a step in which no row is looked up twice.
	ByRows bool
	// Hidden is its time that compute covers, and Exposed what it adds to the step.
	Hidden, Exposed time.Duration
	// Limit says what keeps it from starting earlier.
	Limit string
	// Hoisted and Sunk count the instructions that its start and its wait were moved past.
	Hoisted, Sunk int
}

// Plan returns the machine's plan. The first call times instructions on this
// rank, for a fraction of a second. Once the machine has trained, the times are
// corrected by those of its first steps.
func (m *Machine) Plan() *Plan { return describe(m.inside().Planning()) }

// Cluster describes hosts that each have one network port.
type Cluster struct {
	// World is the number of ranks, of which each host has RanksPerHost, or one if that is zero.
	World, RanksPerHost int
	// BitsPerSecond is the speed of a port, which the ranks of its host share.
	BitsPerSecond float64
	// Latency is the time that a small message takes one way.
	Latency time.Duration
}

// Simulate returns the plan that NewMachine would make on a cluster, without
// starting it. Compute is timed in this process, as for a rank that has all of its cores.
func Simulate(g *gorgonia.ExprGraph, params gorgonia.Nodes, cluster Cluster, opts ...Option) (*Plan, error) {
	c := configure(params, opts)
	c.Require(cluster.World > 0, "the cluster has %d ranks, and must have 1 or more", cluster.World)
	c.Require(cluster.RanksPerHost >= 0, "the cluster has a negative number of ranks on each host, %d", cluster.RanksPerHost)
	c.Require(cluster.BitsPerSecond > 0 || cluster.World <= max(1, cluster.RanksPerHost),
		"the link's speed is %v bits a second, and must be above 0", cluster.BitsPerSecond)
	c.Require(cluster.Latency >= 0, "the link's latency is negative: %v", cluster.Latency)
	planning, err := engine.Simulate(g, c, engine.Cluster{
		World: cluster.World, RanksPerHost: cluster.RanksPerHost, BitsPerSecond: cluster.BitsPerSecond, Latency: cluster.Latency.Seconds(),
	})
	if err != nil {
		return nil, fmt.Errorf("ddp: %w", err)
	}
	return describe(planning), nil
}
