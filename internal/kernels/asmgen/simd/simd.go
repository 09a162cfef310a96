// Package simd is the language in which routines are described once for every
// instruction set. Each architecture implements Machine.
package simd

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/mmcloughlin/avo/gotypes"
)

// Word names an integer or a pointer in a register. The zero Word is none.
type Word int

// Vector names a vector, which may be in a register, in memory or a constant.
type Vector int

// Bundle is some vectors that go through the same instructions side by side, so
// that their latencies overlap. A bundle of one pairs with every vector of a
// longer one.
type Bundle []Vector

// Address is Base + Index + Offset, in bytes.
type Address struct {
	Base, Index Word
	Offset      int
}

// Plus returns the address so many bytes on.
func (a Address) Plus(bytes int) Address {
	a.Offset += bytes
	return a
}

// Tail is the first part of a vector, at the end of a row.
type Tail struct {
	Bytes Word
	Mask  Bundle
}

// Label is a place in a function.
type Label string

// Condition compares two signed words.
type Condition uint8

// The conditions, of the first word against the second.
const (
	Same Condition = iota
	Different
	Above
	NotAbove
)

// Op is an operation on each lane of one to three bundles, a, b and c.
type Op uint8

// Arithmetic follows IEEE 754.
const (
	Add Op = iota
	Sub
	Mul
	Div
	Sqrt
	Floor
	Ceil
	// Max and Min pass a NaN on, and take -0 to be less than +0.
	Max
	Min
	// AtLeast and AtMost limit a by b. They pass on a NaN in a, and may miss one in b.
	AtLeast
	AtMost
	// Larger is a if a > b, and otherwise b. Smaller is the same with <.
	Larger
	Smaller

	// MulAdd is a·b + c, MulSub is a·b - c and NegMulAdd is c - a·b. Each rounds once.
	MulAdd
	MulSub
	NegMulAdd
	// Horner is MulAdd, and may overwrite a.
	Horner
	// Accumulate is MulAdd, and Deduct is NegMulAdd. They may overwrite c.
	Accumulate
	Deduct

	And
	Or
	Xor
	// Clear is b without the bits of a.
	Clear

	// IntSub and ToFloat take the lanes for 32-bit integers.
	IntSub
	ToFloat
	// WideAdd and WideMul take them for 64-bit integers, and need Traits.WideLanes.
	WideAdd
	WideMul

	// These give masks. Up to a width of 32 bytes a mask is a vector whose lanes
	// have all bits set or none, except that Signs is good only for Choose.
	Less
	LessEq
	Equal
	NotEqual
	IsNaN
	Signs
	// Choose is b where the mask a holds, and c elsewhere.
	Choose
)

// Shift moves the bits of 32-bit lanes.
type Shift uint8

// The shifts.
const (
	Left Shift = iota
	Right
	RightSigned
	// These two move those of 64-bit lanes, and need Traits.WideLanes.
	WideLeft
	WideRight
)

// Conversion goes between float32 and a half type, rounding to nearest even.
type Conversion uint8

// The conversions.
const (
	FromFloat16 Conversion = iota
	FromBFloat16
	ToFloat16
	ToBFloat16
)

// ConversionBlock is the elements that Convert takes at a time.
const ConversionBlock = 16

// Traits describe an instruction set.
type Traits struct {
	Name  string
	Width int // of a vector, in bytes
	// FlushesEarly says that the hardware looks for a denormal result before it
	// rounds, where x86 looks afterwards.
	FlushesEarly bool
	// WideLanes says that vectors multiply 64-bit integers faster than scalars do.
	WideLanes bool
}

// Machine writes one file of functions.
type Machine interface {
	Traits() Traits
	// Function writes a function whose elements have size bytes.
	Function(name string, signature *gotypes.Signature, size int, body func())
	// Source returns the file.
	Source() ([]byte, error)

	Words
	Vectors
}

// Words is the part of a Machine that finds addresses and runs loops. A path
// names a parameter, or a part of one such as "dst.At" or "l.From.2".
type Words interface {
	// Argument loads an integer, a pointer or a bool.
	Argument(path string) Word
	LoadWord(from Address) Word
	Zero() Word
	// Locate returns an address as a new word.
	Locate(at Address) Word
	Difference(a, b Word) Word

	// These four change w.
	Scale(w Word, factor int)
	Advance(w Word, bytes int)
	AdvanceBy(w, bytes Word)
	AdvanceByArgument(w Word, path string)

	Place(label Label)
	JumpIf(a Word, holds Condition, b Word, to Label)
	JumpIfZero(w Word, to Label)
	// CountDown takes step from w, and jumps if some is left.
	CountDown(w Word, step int, to Label)
}

// Vectors is the part of a Machine that computes.
type Vectors interface {
	// Read gives adjacent vectors. It may leave them in memory, so use them, or
	// Hold them, before that is written.
	Read(from Address, count int) Bundle
	Hold(b Bundle) Bundle
	Write(to Address, b Bundle)
	// Tail uses up bytes, which are fewer than a vector's and more than none.
	Tail(bytes Word) Tail
	// ReadTail gives zeros after the tail, and reads nothing there.
	ReadTail(from Address, tail Tail) Bundle
	WriteTail(to Address, b Bundle, tail Tail)
	// Broadcast and WriteFirst move one element.
	Broadcast(from Address) Bundle
	WriteFirst(to Address, b Bundle)
	// Prefetch brings a line into the cache of level 1 or 2.
	Prefetch(at Address, level int)

	// Factor broadcasts a float64 argument as an element. Pattern broadcasts the
	// 8 bytes of an argument, and Repeat those of a constant.
	Factor(path string) Bundle
	Pattern(path string) Bundle
	Repeat(bits uint64) Bundle
	// Variables returns count copies, for Set and AddTo to change in a loop.
	Variables(b Bundle, count int) Bundle
	Set(variables, b Bundle)
	AddTo(variables, b Bundle)

	Apply(op Op, operands ...Bundle) Bundle
	Shift(shift Shift, b Bundle, bits int) Bundle
	// Exchange swaps neighbouring runs of so many bytes in one vector.
	Exchange(b Bundle, bytes int) Bundle
	Convert(conversion Conversion, to, from Address)
	// Transposer returns what transposes a square one vector wide, given the
	// bytes between its rows on each side.
	Transposer(toStep, fromStep Word) func(to, from Word)
}

// Component resolves the path of an argument.
func Component(signature *gotypes.Signature, path string) *gotypes.Basic {
	parts := strings.Split(path, ".")
	component := signature.Params().Lookup(parts[0])
	for _, part := range parts[1:] {
		if index, err := strconv.Atoi(part); err == nil {
			component = component.Index(index)
		} else {
			component = component.Field(part)
		}
	}
	basic, err := component.Resolve()
	if err != nil {
		panic(fmt.Sprintf("argument %s: %v", path, err))
	}
	return basic
}
