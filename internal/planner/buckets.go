package planner

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/program"
	"gorgonia.org/gorgonia"
)

// Profile is all that buckets are chosen from. Ranks agree on it first.
type Profile struct {
	// Ready is when each parameter's gradient is complete, and End when all is.
	Ready []float64
	End   float64
	// UpdatePerByte is the optimizer's time for each byte of weights.
	UpdatePerByte float64
	Links         [program.ScopeCount]cost.Link
}

// isAutomatic reports whether measured costs decide the buckets.
func (s Settings) isAutomatic() bool { return !s.ByCap && s.Prefixes == nil && !s.Serial }

// NeedsCosts reports whether the times of instructions bear on the plan.
func (s Settings) NeedsCosts() bool {
	return s.Scopes[program.World].Size > 1 && (s.isAutomatic() || s.updatesEarly())
}

// Profile plays the base program under a cost model.
func (p *Planner) Profile(model *cost.Model) Profile {
	profile := Profile{Ready: make([]float64, len(p.Params)), Links: model.Links}
	ends := make([]float64, len(p.Base))
	for i, in := range p.Base {
		profile.End += model.Instr(in)
		ends[i] = profile.End
	}
	last := distribute.LastWrites(p.Base)
	for i, param := range p.Params {
		if at, reached := last[param.Port.Gradient]; reached {
			profile.Ready[i] = ends[at]
		} else {
			profile.Ready[i] = profile.End
		}
	}
	if p.Optimizer {
		update := p.sampleUpdate()
		profile.UpdatePerByte = model.Instr(update) / float64(update.In[0].Buffer.Bytes())
	}
	return profile
}

// Measurable returns the instructions whose times Profile asks for.
func (p *Planner) Measurable() program.Program { return append(slices.Clip(p.Base), p.sampleUpdate()) }

// sampleUpdate returns an update of a typical size.
func (p *Planner) sampleUpdate() *program.Instr {
	n := min(1<<18, p.Bytes()/p.DType.Size())
	vector := program.Contiguous(&program.Buffer{DType: p.DType, Len: n}, 0, n)
	return &program.Instr{
		Op: program.Update, In: []program.Operand{vector, vector.Slice(0, 0, 1, 1, 0)},
		Out: slices.Repeat([]program.Operand{vector}, 1+p.Moments),
	}
}

// Bytes returns the size of the parameters as this rank computes with them.
func (p *Planner) Bytes() (bytes int) {
	for _, param := range p.Params {
		bytes += param.Port.Buffer.Bytes()
	}
	return bytes
}

// Bucket groups the parameters and fixes the layout.
func (p *Planner) Bucket(profile Profile) error {
	ready := map[*distribute.Param]float64{}
	var inOrder []*distribute.Param
	for i, param := range slices.Backward(p.Params) {
		if !param.Ignored {
			ready[param], inOrder = profile.Ready[i], append(inOrder, param)
		}
	}
	slices.SortStableFunc(inOrder, func(a, b *distribute.Param) int { return cmp.Compare(ready[a], ready[b]) })

	groups, piece := [][]*distribute.Param{inOrder}, 0
	switch {
	case p.ByCap:
		groups = p.bySubgraph(inOrder)
	case p.Prefixes != nil:
		var err error
		if groups, err = p.byPrefix(inOrder); err != nil {
			return err
		}
		slices.SortStableFunc(groups, func(a, b []*distribute.Param) int { return cmp.Compare(ready[a[len(a)-1]], ready[b[len(b)-1]]) })
	case p.isAutomatic() && p.Scopes[program.World].Size > 1:
		groups, piece = p.byCost(inOrder, ready, profile)
	}
	p.Layout = distribute.NewLayout(p.Config, p.Params, byScope(groups), piece)
	if p.updatesEarly() {
		p.Layout.Held = min(p.queuedAtEnd(ready, profile), p.hidingUpdates(profile))
	}
	return nil
}

// updatesEarly reports whether some buckets are updated while others are on the wire.
func (s Settings) updatesEarly() bool {
	return s.Optimizer && s.CheckFinite && s.Sharding == distribute.ShardNone && s.ClipNorm == 0 && s.LowRank == 0 && !s.Serial
}

// queuedAtEnd counts the last buckets that will not have reached the link when
// the backward pass ends, even if that takes somewhat longer than measured.
func (p *Planner) queuedAtEnd(ready map[*distribute.Param]float64, profile Profile) int {
	const margin = 1.25
	free := 0.0
	for i, b := range p.Layout.Buckets {
		latest := 0.0
		for _, param := range b.Params {
			latest = max(latest, ready[param])
		}
		if latest >= profile.End || free >= margin*profile.End {
			return len(p.Layout.Buckets) - i
		}
		free = max(free, latest) + p.onWire(b, profile)
	}
	return 0
}

// hidingUpdates counts the last buckets that are on the wire for as long as all
// updates take. Holding more back gains nothing, and idles the link in a slow step.
func (p *Planner) hidingUpdates(profile Profile) (count int) {
	left := schedule.Slowest * profile.UpdatePerByte * float64(p.Bytes())
	for _, b := range slices.Backward(p.Layout.Buckets) {
		if left <= 0 {
			break
		}
		left, count = left-p.onWire(b, profile), count+1
	}
	return count
}

func (p *Planner) onWire(b *distribute.Bucket, profile Profile) float64 {
	return profile.Links[b.Scope].Time(program.AllReduce, (b.Hi-b.Lo)*p.Wire.Size())
}

// bySubgraph sends the last subgraph first. Parameters that no loss reaches go last.
func (p *Planner) bySubgraph(inOrder []*distribute.Param) [][]*distribute.Param {
	turnOf := map[*gorgonia.Node]int{}
	for i, subgraph := range p.Subgraphs {
		for _, n := range subgraph.Params {
			turnOf[n] = i
		}
	}
	subgraphOf := map[*distribute.Param]int{}
	for i, param := range p.Params {
		subgraphOf[param] = turnOf[p.Model.Params[i].Node]
	}
	groups := make([][]*distribute.Param, len(p.Subgraphs))
	for _, param := range inOrder {
		groups[subgraphOf[param]] = append(groups[subgraphOf[param]], param)
	}
	slices.Reverse(groups)
	return groups
}

// byPrefix makes the user's groups, and one more of whatever they leave out.
func (p *Planner) byPrefix(inOrder []*distribute.Param) ([][]*distribute.Param, error) {
	groups, matched := make([][]*distribute.Param, len(p.Prefixes)+1), map[string]bool{}
	for _, param := range inOrder {
		group := len(p.Prefixes)
		for i, prefixes := range p.Prefixes {
			for _, prefix := range prefixes {
				if !strings.HasPrefix(param.Name, prefix) {
					continue
				}
				if group < i {
					return nil, fmt.Errorf("the bucket groups %q and %q overlap: both match the parameter %q", p.Prefixes[group], prefixes, param.Name)
				}
				group, matched[prefix] = i, true
			}
		}
		groups[group] = append(groups[group], param)
	}
	for _, prefix := range slices.Concat(p.Prefixes...) {
		if !matched[prefix] {
			return nil, fmt.Errorf("the bucket prefix %q matches no synchronised parameter", prefix)
		}
	}
	return slices.DeleteFunc(groups, func(group []*distribute.Param) bool { return len(group) == 0 }), nil
}

func (p *Planner) byCost(inOrder []*distribute.Param, ready map[*distribute.Param]float64, profile Profile) (groups [][]*distribute.Param, piece int) {
	size := p.Wire.Size()
	backward := schedule.Backward{End: profile.End, Links: profile.Links, AfterPerByte: profile.UpdatePerByte * float64(p.DType.Size()/size)}
	for _, param := range inOrder {
		backward.Gradients = append(backward.Gradients, schedule.Gradient{Bytes: param.Len() * size, Ready: ready[param], Scope: param.Scope()})
	}
	switch p.Sharding {
	case distribute.ShardOptimizer:
		// A bucket's weights are awaited whole, at their first use in the next step.
		backward.MaxBytes = p.Bytes() / p.DType.Size() * size / 16
	case distribute.ShardParams:
		// A few whole buckets are in memory at once.
		backward.MaxBytes = max(1, p.Bytes()/p.DType.Size()*size/32)
	}
	counts := backward.Merge()
	for _, count := range counts {
		groups, inOrder = append(groups, inOrder[:count]), inOrder[count:]
	}
	if p.Sharding == distribute.ShardParams || p.LowRank > 0 { // both work on whole parameters
		return groups, 0
	}
	return groups, backward.Piece(counts) / size
}

// byScope parts divided weights from whole ones, which other ranks share, and drops empty groups.
func byScope(groups [][]*distribute.Param) (parted [][]*distribute.Param) {
	for _, group := range groups {
		for _, divided := range []bool{true, false} {
			part := slices.DeleteFunc(slices.Clone(group), func(p *distribute.Param) bool { return p.Divided != divided })
			if len(part) > 0 {
				parted = append(parted, part)
			}
		}
	}
	return parted
}
