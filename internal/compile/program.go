package compile

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/program"
)

// Program is a finished step.
type Program struct {
	schedule.Schedule
	// Carries says whose gradients or weights each collective carries.
	Carries map[*program.Collective]*distribute.Bucket
	// Stages cover the instructions, in order.
	Stages []Stage
}

// Stage is the forward pass, one subgraph's backward pass, or all that follows those.
type Stage struct {
	Name string
	// Subgraph is the one whose backward pass this is, or -1.
	Subgraph int
	// First is the index of its first instruction.
	First int
}

// findStages begins a stage at the first instruction of each subgraph's backward
// pass, so a subgraph's checks and the start of its all-reduce end its own stage.
// Instructions that the scheduler has moved say nothing of where they now are.
func (p *Program) findStages(subgraphs map[*program.Instr]int) {
	p.Stages = []Stage{{"forward", -1, 0}}
	last := -1
	for i, in := range p.Program {
		subgraph, isBackward := subgraphs[in]
		if !isBackward || in.Collective != nil || p.Moves[in].Distance > 0 {
			continue
		}
		if last < 0 || subgraph < p.Stages[len(p.Stages)-1].Subgraph {
			p.Stages = append(p.Stages, Stage{fmt.Sprint("backward ", subgraph), subgraph, i})
		}
		last = i
	}
	if last < 0 {
		return
	}
	rest := slices.IndexFunc(p.Program[last:], func(in *program.Instr) bool {
		return in.Op == program.Update || in.Op == program.Wait && in.Phase != program.Backward
	})
	if rest > 0 {
		p.Stages = append(p.Stages, Stage{"update", -1, last + rest})
	}
}

// StageAt returns the index of the stage that an instruction is in.
func (p *Program) StageAt(instr int) int {
	return sort.Search(len(p.Stages), func(i int) bool { return p.Stages[i].First > instr }) - 1
}

// Collectives describes, in order, those that every rank must start alike. The
// partners' own are left out, since replicas' batches may differ in size.
func (p *Program) Collectives() []string {
	var list []string
	for _, in := range p.Program {
		if in.Op != program.Start || in.Collective.Scope == program.Partners {
			continue
		}
		text := fmt.Sprintf("an %v of %d elements", in.Collective.Kind, in.Out[0].Count())
		if bucket := p.Carries[in.Collective]; bucket != nil {
			for _, param := range bucket.Params {
				text += fmt.Sprintf(" %q", param.Name)
			}
		}
		list = append(list, text)
	}
	return list
}

// SameCollectives fails unless one rank may run a while another runs b.
func SameCollectives(a, b *Program) error {
	const none = "no further collective"
	first, second := append(a.Collectives(), none), append(b.Collectives(), none)
	for i := range min(len(first), len(second)) {
		if first[i] != second[i] {
			return fmt.Errorf("where the first graph has %s, this one has %s", first[i], second[i])
		}
	}
	return nil
}

// String lists the instructions by stage, with their sources.
func (p *Program) String() string {
	var text strings.Builder
	for i, in := range p.Program {
		if stage := p.Stages[p.StageAt(i)]; stage.First == i {
			fmt.Fprintf(&text, "%s:\n", stage.Name)
		}
		fmt.Fprintf(&text, "\t%v  # %s\n", in, Describe(in))
	}
	return text.String()
}

// Describe says in a few words what an instruction does, and for what.
func Describe(in *program.Instr) string {
	switch {
	case in.Collective != nil:
		return in.Collective.Kind.String() + " " + in.Collective.Name
	case in.Op == program.Table:
		return fmt.Sprintf("table %v %s", in.Stage, in.Label)
	case in.Phase == program.Forward:
		return "forward " + in.Op.String() + " " + in.Label
	case in.Phase == program.Backward:
		return "backward " + in.Op.String() + " " + in.Label
	}
	return in.Op.String() + " " + in.Label
}

// DescribeFully is Describe with the functions that a Map applies, and the shapes.
func DescribeFully(in *program.Instr) string {
	text := Describe(in)
	if in.Expr != nil {
		var fns []string
		for _, term := range in.Expr.Terms {
			if term.Fn.Arity() > 0 && !slices.Contains(fns, term.Fn.String()) {
				fns = append(fns, term.Fn.String())
			}
		}
		if at := slices.IndexFunc(in.Expr.Results, func(r program.Result) bool { return r.Reduce != program.NoReduce }); at >= 0 {
			fns = append(fns, map[program.Reduce]string{program.ReduceSum: "sum", program.ReduceMax: "largest"}[in.Expr.Results[at].Reduce])
		}
		return fmt.Sprintf("%s %v (%s)", text, in.Out[0].Shape, cmp.Or(strings.Join(fns, " "), "copy"))
	}
	if in.Op == program.MatMul {
		return fmt.Sprintf("%s %v×%v", text, in.In[0].Shape, in.In[1].Shape)
	}
	if in.Op == program.Table {
		return text
	}
	return fmt.Sprint(text, " ", in.Out[0].Shape)
}
