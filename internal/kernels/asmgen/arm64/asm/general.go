package asm

import "fmt"

// The instructions in this file are Go's own. Results come first here, although
// they come last in Go's assembly.

// Move loads a word from an argument, a symbol or an immediate, as Go spells it.
func (f *Function) Move(d X, source string) { f.plain("MOVD "+source+", R{0}", out(d, -1)) }

// MoveBool loads a bool argument.
func (f *Function) MoveBool(d X, argument string) { f.plain("MOVBU "+argument+", R{0}", out(d, -1)) }

// MoveFloat loads a float64 argument.
func (f *Function) MoveFloat(d V, argument string) { f.plain("FMOVD "+argument+", F{0}", out(d, -1)) }

// MoveFirst is Move, at the very start of the function.
func (f *Function) MoveFirst(d X, source string) {
	rest := f.instrs
	f.instrs = nil
	f.Move(d, source)
	f.instrs = append(f.instrs, rest...)
}

// Copy sets d to n.
func (f *Function) Copy(d, n X) {
	f.plain("MOVD R{1}, R{0}", out(d, -1), in(n, -1))
	f.instrs[len(f.instrs)-1].copies = true
}

// Get loads with a move such as MOVD or MOVBU. The offset may be a symbol.
func (f *Function) Get(move string, d X, offset string, base X) {
	f.plain(move+" "+offset+"(R{1}), R{0}", out(d, -1), in(base, -1))
}

// Put stores with a move such as MOVD or MOVW.
func (f *Function) Put(move string, s X, offset string, base X) {
	f.plain(move+" R{0}, "+offset+"(R{1})", in(s, -1), in(base, -1))
}

// Next loads with a move such as MOVD, and then advances base.
func (f *Function) Next(move string, d, base X, bytes int) {
	f.plain(fmt.Sprintf("%s.P %d(R{1}), R{0}", move, bytes), out(d, -1), inOut(base, -1))
}

// GetPair loads two adjacent words.
func (f *Function) GetPair(first, second X, offset int, base X) {
	f.plain(fmt.Sprintf("LDP %d(R{2}), (R{0}, R{1})", offset), out(first, -1), out(second, -1), in(base, -1))
}

// Compute sets d to n ∘ m, for an opcode such as ADD.
func (f *Function) Compute(opcode string, d, n, m X) {
	f.plain(opcode+" R{2}, R{1}, R{0}", out(d, -1), in(n, -1), in(m, -1))
}

// ComputeWith is Compute with an immediate.
func (f *Function) ComputeWith(opcode string, d, n X, immediate int) {
	f.plain(fmt.Sprintf("%s $%d, R{1}, R{0}", opcode, immediate), out(d, -1), in(n, -1))
}

// AddAs adds m to n once it has been shifted or extended, as by "<<3" or ".UXTB".
func (f *Function) AddAs(d, n, m X, change string) {
	f.plain("ADD R{2}"+change+", R{1}, R{0}", out(d, -1), in(n, -1), in(m, -1))
}

// Compare sets the flags from n - m.
func (f *Function) Compare(n, m X) { f.plain("CMP R{1}, R{0}", in(n, -1), in(m, -1)) }

// CompareWith is Compare with an immediate.
func (f *Function) CompareWith(n X, immediate int) {
	f.plain(fmt.Sprintf("CMP $%d, R{0}", immediate), in(n, -1))
}

// Select sets d to yes if the flags meet a condition such as LE, and else to no.
func (f *Function) Select(condition string, d, yes, no X) {
	f.plain("CSEL "+condition+", R{1}, R{2}, R{0}", out(d, -1), in(yes, -1), in(no, -1))
}

// Place puts a label here.
func (f *Function) Place(label string) { f.instrs = append(f.instrs, instr{label: label}) }

// Branch is B, or a branch on the flags such as BNE.
func (f *Function) Branch(opcode, label string) {
	f.instrs = append(f.instrs, instr{text: opcode + " " + label, target: label, stops: opcode == "B"})
}

// BranchOn is CBZ or CBNZ, or with its bit, as in "TBZ $2,", a test of that.
func (f *Function) BranchOn(opcode string, n X, label string) {
	f.instrs = append(f.instrs, instr{text: opcode + " R{0}, " + label, target: label, operands: []operand{in(n, -1)}})
}

// Return leaves the function.
func (f *Function) Return() { f.instrs = append(f.instrs, instr{text: "RET", stops: true}) }

// Comment adds a line of comment.
func (f *Function) Comment(text string) { f.plain("// " + text) }
