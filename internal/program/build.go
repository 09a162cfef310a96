package program

import "github.com/lockstep/lockstep/internal/prim"

// Term returns the index of a term, which it adds unless it is already there.
func (e *Expr) Term(term Term) int {
	for i, old := range e.Terms {
		if old == term {
			return i
		}
	}
	e.Terms = append(e.Terms, term)
	return len(e.Terms) - 1
}

// Load returns the term that reads a view in a Map instruction.
func (in *Instr) Load(view Operand) int {
	for i, old := range in.In {
		if old.SameView(view) {
			return in.Expr.Term(Term{Fn: prim.Load, A: i})
		}
	}
	in.In = append(in.In, view)
	return in.Expr.Term(Term{Fn: prim.Load, A: len(in.In) - 1})
}

// Const returns the term of a constant in a Map instruction.
func (in *Instr) Const(value float64) int { return in.Expr.Term(Term{Fn: prim.Const, Value: value}) }

// Apply returns the term that applies fn in a Map instruction.
func (in *Instr) Apply(fn prim.Fn, args ...int) int {
	term := Term{Fn: fn, A: args[0]}
	if len(args) > 1 {
		term.B = args[1]
	}
	return in.Expr.Term(term)
}

// Yield sends a term of a Map instruction to an output, and returns the instruction.
func (in *Instr) Yield(out Operand, term int, reduce Reduce) *Instr {
	in.Out = append(in.Out, out)
	in.Expr.Results = append(in.Expr.Results, Result{Term: term, Reduce: reduce})
	return in
}

// NewMap starts a Map instruction with no terms.
func NewMap() *Instr { return &Instr{Op: Map, Expr: &Expr{}} }

// Copy returns an instruction that writes src to dst.
func Copy(dst, src Operand) *Instr {
	in := NewMap()
	return in.Yield(dst, in.Load(src), NoReduce)
}

// Fill returns an instruction that writes a constant to dst.
func Fill(dst Operand, value float64) *Instr {
	in := NewMap()
	return in.Yield(dst, in.Const(value), NoReduce)
}

// Exchange returns the Start and the Wait of a collective on a vector.
func Exchange(collective *Collective, vector Operand) (start, wait *Instr) {
	return &Instr{Op: Start, Out: []Operand{vector}, Collective: collective, Label: collective.Name},
		&Instr{Op: Wait, Out: []Operand{vector}, Collective: collective, Label: collective.Name}
}
