package ddp

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/program"
)

func describe(p *engine.Planning) *Plan {
	predicted, corrected := p.Predict()
	plan := &Plan{
		World: p.Scopes[program.World].Size, Hosts: p.Hosts(), Device: p.Traits.Name,
		Subgraphs: p.Subgraphs(), Buckets: describeBuckets(p, predicted),
		Compute: engine.Duration(predicted.Compute), Exposed: engine.Duration(max(0, predicted.Step-predicted.Compute)), Corrected: corrected,
		PeakMemory: int64(peakMemory(p.First.Program) - p.Layout.Unused()),
		Costliest:  costliest(p.First.Program, predicted), Fallbacks: fallbacks(p),
	}
	if !p.Traits.HostMemory {
		plan.Copies = engine.Duration(cost.Copy(copiedBytes(p)))
	}
	plan.Step = plan.Compute + plan.Exposed + plan.Copies
	for _, span := range p.Timeline(predicted) {
		plan.Timeline = append(plan.Timeline, Span(span))
	}
	return plan
}

func describeBuckets(p *engine.Planning, predicted schedule.Prediction) (buckets []Bucket) {
	step, sunk := p.First, map[*program.Collective]int{}
	if p.Scopes[program.World].Size == 1 { // nothing is sent, but the buckets are laid out all the same
		for _, b := range slices.Concat(p.Layout.Buckets, p.Layout.Tables) {
			elements := b.Hi - b.Lo
			if table := b.Params[0]; table.ByRows() {
				elements = p.RowsSent(table) * table.Width
			}
			buckets = append(buckets, Bucket{
				Kind: program.AllReduce.String(), Subgraph: b.Subgraph, Params: paramNames(b), Bytes: int64(elements * p.Wire.Size()),
				ByRows: b.Params[0].ByRows(), Limit: "one rank",
			})
		}
		return buckets
	}
	for _, in := range step.Program {
		if in.Op == program.Wait {
			sunk[in.Collective] = step.Moves[in].Distance
		}
	}
	for i, in := range step.Program {
		b := step.Carries[in.Collective]
		if b == nil || in.Op != program.Start {
			continue
		}
		at, exposed, move := predicted.Intervals[i], predicted.Exposed[in.Collective], step.Moves[in]
		buckets = append(buckets, Bucket{
			Kind: in.Collective.Kind.String(), Subgraph: b.Subgraph, Params: paramNames(b), Bytes: int64(cost.Bytes(in)), ByRows: b.Params[0].ByRows(),
			Hidden: engine.Duration(max(0, at.End-at.Start-exposed)), Exposed: engine.Duration(exposed),
			Limit: limitOf(move, predicted.Queued[in.Collective]), Hoisted: move.Distance, Sunk: sunk[in.Collective],
		})
	}
	return buckets
}

func paramNames(bucket *distribute.Bucket) []string {
	names := make([]string, len(bucket.Params))
	for i, param := range bucket.Params {
		names[i] = param.Name
	}
	return names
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

// costliest adds up the instructions that do the same to the same shapes, and names each kind after its first.
func costliest(instrs program.Program, predicted schedule.Prediction) []Operation {
	const listed = 10
	var kinds []Operation
	indexOf := map[string]int{}
	for i, in := range instrs {
		if in.Op >= program.Host || in.Phase == program.Idle {
			continue
		}
		key := fmt.Sprint(in.Phase, cost.Signature(in))
		if _, seen := indexOf[key]; !seen {
			indexOf[key], kinds = len(kinds), append(kinds, Operation{Name: compile.DescribeFully(in)})
		}
		kind := &kinds[indexOf[key]]
		kind.Count, kind.Time = kind.Count+1, kind.Time+engine.Duration(predicted.Intervals[i].End-predicted.Intervals[i].Start)
	}
	slices.SortStableFunc(kinds, func(a, b Operation) int { return cmp.Compare(b.Time, a.Time) })
	return kinds[:min(listed, len(kinds))]
}

func fallbacks(p *engine.Planning) (kinds []Operation) {
	for _, name := range p.Model.Fallbacks() {
		at := slices.IndexFunc(kinds, func(kind Operation) bool { return kind.Name == name })
		if at < 0 {
			at, kinds = len(kinds), append(kinds, Operation{Name: name})
		}
		kinds[at].Count++
	}
	return kinds
}

func peakMemory(p program.Program) int {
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
	return bytes
}

// copiedBytes counts what crosses between host and device in a step, other than its inputs.
func copiedBytes(p *engine.Planning) (bytes int) {
	if !p.Resident { // weights go up, and gradients come down
		bytes = 2 * p.Bytes()
	}
	for _, in := range p.First.Program {
		for operand := range in.Operands() {
			if in.Op == program.Host {
				bytes += operand.Count() * operand.DType().Size()
			}
		}
	}
	return bytes
}
