package lower

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// lookBack bounds the search for a Map to join, and so keeps lowering linear.
const lookBack = 12

// mergeMaps joins Maps that walk the same memory, so that they take one pass,
// and then drops stores that nothing reads. The joined Map takes the earlier
// one's place if it can, and otherwise the later one's.
func mergeMaps(instrs program.Program) program.Program {
	merged := instrs[:0]
	for _, in := range instrs {
		if in.Op != program.Map || !joinEarlier(merged, in) {
			merged = pullDown(merged, in)
		}
	}
	read := map[*program.Buffer]bool{}
	for _, in := range merged {
		for operand, isOutput := range in.Operands() {
			read[operand.Buffer] = read[operand.Buffer] || !isOutput || in.Op == program.Start
		}
	}
	for _, in := range merged {
		for i := len(in.Out) - 1; in.Op == program.Map && i >= 0 && len(in.Out) > 1; i-- {
			if buffer := in.Out[i].Buffer; buffer.Class == program.Temp && !read[buffer] {
				in.Out, in.Expr.Results = slices.Delete(in.Out, i, i+1), slices.Delete(in.Expr.Results, i, i+1)
			}
		}
	}
	return merged
}

func joinEarlier(before program.Program, late *program.Instr) bool {
	for _, early := range slices.Backward(before[max(0, len(before)-lookBack):]) {
		if shareBuffer(late.Out, early.In) || shareBuffer(late.Out, early.Out) {
			return false
		}
		if tryJoin(early, late) {
			return true
		}
		if shareBuffer(late.In, early.Out) {
			return false
		}
	}
	return false
}

// pullDown appends an instruction, joined with an earlier Map that can wait for it.
func pullDown(before program.Program, late *program.Instr) program.Program {
	for i := len(before) - 1; late.Op == program.Map && i >= max(0, len(before)-lookBack); i-- {
		early := before[i]
		overwrites := func(in *program.Instr) bool { return shareBuffer(in.Out, early.In) || shareBuffer(in.Out, early.Out) }
		blocks := func(in *program.Instr) bool { return overwrites(in) || shareBuffer(in.In, early.Out) }
		if mayJoin(early, late) && !overwrites(late) && !slices.ContainsFunc(before[i+1:], blocks) && tryJoin(early, late) {
			return append(slices.Delete(before, i, i+1), early)
		}
	}
	return append(before, late)
}

func shareBuffer(these, those []program.Operand) bool {
	return slices.ContainsFunc(these, func(a program.Operand) bool {
		return slices.ContainsFunc(those, func(b program.Operand) bool { return a.Buffer == b.Buffer })
	})
}

// mayJoin is a quick test that rules most pairs out.
func mayJoin(early, late *program.Instr) bool {
	return early.Op == program.Map && early.Phase == late.Phase && early.Out[0].Count() == late.Out[0].Count() &&
		(shareBuffer(late.In, early.Out) || shareBuffer(late.In, early.In))
}

// tryJoin makes early do late's work too, in the shape of either.
func tryJoin(early, late *program.Instr) bool {
	if !mayJoin(early, late) {
		return false
	}
	for _, shape := range [][]int{early.Out[0].Shape, late.Out[0].Shape} {
		first, second := inShape(early, shape), inShape(late, shape)
		if first != nil && second != nil && canJoin(first, second) {
			*early = *first
			join(early, second)
			return true
		}
	}
	return false
}

// inShape returns a Map that walks the same points as another shape, or nil if strides cannot say it.
func inShape(in *program.Instr, shape []int) *program.Instr {
	if slices.Equal(in.Out[0].Shape, shape) {
		return in
	}
	moved := *in
	moved.In, moved.Out = slices.Clone(in.In), slices.Clone(in.Out)
	for operand := range moved.Operands() {
		view, ok := operand.Reshape(shape)
		if !ok {
			return nil
		}
		*operand = view
	}
	return &moved
}

func canJoin(early, late *program.Instr) bool {
	if len(early.Expr.Terms)+len(late.Expr.Terms) > program.MaxTerms ||
		len(early.In)+len(early.Out)+len(late.In)+len(late.Out) > program.MaxOperands {
		return false
	}
	if a, b := reducedStrides(early), reducedStrides(late); a != nil && b != nil &&
		!slices.EqualFunc(a, b, func(x, y int) bool { return (x == 0) == (y == 0) }) {
		return false
	}
	saves := false
	for _, view := range late.In {
		for i, out := range early.Out {
			if out.Buffer != view.Buffer {
				continue
			}
			if !out.SameView(view) || out.Mode != program.Overwrite || early.Expr.Results[i].Reduce != program.NoReduce {
				return false
			}
			saves = true
		}
		saves = saves || !isBroadcast(view) && slices.ContainsFunc(early.In, view.SameView)
	}
	return saves
}

func reducedStrides(in *program.Instr) []int {
	for i, result := range in.Expr.Results {
		if result.Reduce != program.NoReduce {
			return in.Out[i].Strides
		}
	}
	return nil
}

func join(early, late *program.Instr) {
	terms := make([]int, len(late.Expr.Terms))
	for i, term := range late.Expr.Terms {
		switch term.Fn {
		case prim.Const:
			terms[i] = early.Const(term.Value)
		case prim.Load:
			if out := slices.IndexFunc(early.Out, late.In[term.A].SameView); out >= 0 {
				terms[i] = early.Expr.Results[out].Term
			} else {
				terms[i] = early.Load(late.In[term.A])
			}
		default:
			terms[i] = early.Apply(term.Fn, []int{terms[term.A], terms[term.B]}[:term.Fn.Arity()]...)
		}
	}
	for i, result := range late.Expr.Results {
		early.Yield(late.Out[i], terms[result.Term], result.Reduce)
	}
}
