package ddp

import (
	"time"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/program"
)

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func paramNames(bucket *distribute.Bucket) []string {
	names := make([]string, len(bucket.Params))
	for i, param := range bucket.Params {
		names[i] = param.Name
	}
	return names
}

func describe(planning *engine.Planning) *Plan {
	p, step, costs, traits := planning.Planner, planning.First, &planning.Costs, planning.Traits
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
		plan.Timeline = append(plan.Timeline, Span{engine.SpanName(in), in.Op == program.Start, duration(at.Start), duration(at.End)})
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
