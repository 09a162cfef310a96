package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// Op is an operation on tiles: any prim.Fn that takes arguments, converted, or
// one of the constants below.
type Op uint8

// Copy is dst = a.
const Copy = Op(prim.Load)

const (
	// MulAdd is a·b + c. In assembly it rounds once, as do the next two.
	MulAdd = Op(prim.FnCount) + iota
	// MulSub is a·b - c.
	MulSub
	// NegMulAdd is c - a·b.
	NegMulAdd
	// AddMul is (a + b)·c. It rounds twice, as do the next two.
	AddMul
	// SubMul is (a - b)·c.
	SubMul
	// MulMul is (a·b)·c.
	MulMul

	// RowSum adds up each row of a, and then that row's one element of c, into
	// that row's one element of dst. A row's result depends on no other row.
	RowSum
	// RowDot is RowSum of a·b.
	RowDot
	// RowMax is like RowSum, and passes NaN on.
	RowMax

	opCount
)

// Form says which operands of an Op hold one element for each row.
type Form uint8

// At least one operand is a vector, except that Copy takes ScalarA. The c of a
// row reduction is not marked.
const (
	ScalarA Form = 1 << iota
	ScalarB
	ScalarC
	formCount
)

// Tile is rows of adjacent elements. Step is the bytes from one row to the
// next, and 0 repeats a row.
type Tile struct {
	At   unsafe.Pointer
	Step int
}

// Kernel applies an Op to at least one row and column. It ignores the operands
// that the Op does not take, and dst may be exactly one of the others. In
// float32 assembly, Log takes a denormal for zero.
type Kernel func(dst, a, b, c Tile, rows, cols int)

// Kernel returns the routine for an operation.
func (s *Set) Kernel(op Op, form Form) Kernel { return s.ops[op][form] }

// Transcendental reports whether an Op computes for much longer than it takes
// to read its operand. Its kernel may prefetch b and c, as if they had the shape
// of a, so they should be memory that is needed soon or is already cached.
func (op Op) Transcendental() bool { return Op(prim.Exp) <= op && op <= Op(prim.Softplus) }

// Prefetch brings some bytes into the first-level cache, from so far ahead of an
// address on. Those need not be the caller's memory. Portable Go cannot do that.
func (s *Set) Prefetch(at unsafe.Pointer, ahead, bytes int) {
	if s.prefetch != nil {
		s.prefetch(at, ahead, bytes)
	}
}

// arity counts the operands that a Form can mark.
func (op Op) arity() int {
	switch {
	case op == Copy, op == RowSum, op == RowMax:
		return 1
	case op == RowDot:
		return 2
	case op >= MulAdd:
		return 3
	}
	return prim.Fn(op).Arity()
}

// commuting lists the ops whose a and b can change places.
var commuting = []Op{
	Op(prim.Add), Op(prim.Mul), Op(prim.Max), Op(prim.Min), Op(prim.Equal), Op(prim.NotEqual),
	MulAdd, MulSub, NegMulAdd, AddMul, MulMul, RowDot,
}

// mirrorForms supplies the forms for which no assembly is generated, because
// they are another with a and b exchanged.
func (s *Set) mirrorForms() {
	for _, op := range commuting {
		for _, third := range []Form{0, ScalarC} {
			if mirror := s.ops[op][ScalarB|third]; mirror != nil {
				s.ops[op][ScalarA|third] = func(dst, a, b, c Tile, rows, cols int) { mirror(dst, b, a, c, rows, cols) }
			}
		}
	}
}
