package asm

import (
	"fmt"
	"strings"
)

// The places of the registers' fields in a word, by the Arm manual's names.
const rd, rn, rt2, rm = 0, 5, 10, 16

// Op is a vector instruction on one or two registers.
type Op struct {
	// In text, T stands for the arrangement: 4s or 2d. The word is that for 4s.
	text string
	word uint32
	// keeps says that the result's register is an operand too.
	keeps bool
}

func typed(name string, word uint32) Op {
	return Op{text: name + " v{0}.T, v{1}.T, v{2}.T", word: word}
}
func unary(name string, word uint32) Op { return Op{text: name + " v{0}.T, v{1}.T", word: word} }

func bitwise(name string, word uint32) Op {
	return Op{text: name + " v{0}.16b, v{1}.16b, v{2}.16b", word: word}
}

func (op Op) keeping() Op {
	op.keeps = true
	return op
}

// The instructions, by the Arm manual's names.
var (
	FADD  = typed("fadd", 0x4e20d400)
	FSUB  = typed("fsub", 0x4ea0d400)
	FMUL  = typed("fmul", 0x6e20dc00)
	FDIV  = typed("fdiv", 0x6e20fc00)
	FMAX  = typed("fmax", 0x4e20f400)
	FMIN  = typed("fmin", 0x4ea0f400)
	FMLA  = typed("fmla", 0x4e20cc00).keeping()
	FMLS  = typed("fmls", 0x4ea0cc00).keeping()
	FCMEQ = typed("fcmeq", 0x4e20e400)
	FCMGE = typed("fcmge", 0x6e20e400)
	FCMGT = typed("fcmgt", 0x6ea0e400)
	ADD   = typed("add", 0x4ea08400)
	SUB   = typed("sub", 0x6ea08400)
	CMTST = typed("cmtst", 0x4ea08c00)
	TRN1  = typed("trn1", 0x4e802800)
	TRN2  = typed("trn2", 0x4e806800)

	AND = bitwise("and", 0x4e201c00)
	BIC = bitwise("bic", 0x4e601c00)
	ORR = bitwise("orr", 0x4ea01c00)
	EOR = bitwise("eor", 0x6e201c00)
	BSL = bitwise("bsl", 0x6e601c00).keeping()
	BIT = bitwise("bit", 0x6ea01c00).keeping()

	FSQRT  = unary("fsqrt", 0x6ea1f800)
	FNEG   = unary("fneg", 0x6ea0f800)
	FRINTM = unary("frintm", 0x4e219800)
	FRINTP = unary("frintp", 0x4ea18800)
	SCVTF  = unary("scvtf", 0x4e21d800)
	CMLTZ  = Op{text: "cmlt v{0}.T, v{1}.T, #0", word: 0x4ea0a800}

	MVN    = Op{text: "mvn v{0}.16b, v{1}.16b", word: 0x6e205800}
	TBL    = Op{text: "tbl v{0}.16b, {v{1}.16b}, v{2}.16b", word: 0x4e000000}
	EXT8   = Op{text: "ext v{0}.16b, v{1}.16b, v{2}.16b, #8", word: 0x6e004000}
	REV64  = Op{text: "rev64 v{0}.4s, v{1}.4s", word: 0x4ea00800}
	ZIP1D  = Op{text: "zip1 v{0}.2d, v{1}.2d, v{2}.2d", word: 0x4ec03800}
	ZIP2D  = Op{text: "zip2 v{0}.2d, v{1}.2d, v{2}.2d", word: 0x4ec07800}
	UZP2H  = Op{text: "uzp2 v{0}.8h, v{1}.8h, v{2}.8h", word: 0x4e405800}
	DUPS   = Op{text: "dup v{0}.4s, v{1}.s[0]", word: 0x4e040400}
	DUPD   = Op{text: "dup v{0}.2d, v{1}.d[0]", word: 0x4e080400}
	ADDV   = Op{text: "addv s{0}, v{1}.4s", word: 0x4eb1b800}
	FCVTSD = Op{text: "fcvt s{0}, d{1}", word: 0x1e624000}
	FCVTL  = Op{text: "fcvtl v{0}.4s, v{1}.4h", word: 0x0e217800}
	FCVTL2 = Op{text: "fcvtl2 v{0}.4s, v{1}.8h", word: 0x4e217800}
	FCVTN  = Op{text: "fcvtn v{0}.4h, v{1}.4s", word: 0x0e216800}
	FCVTN2 = Op{text: "fcvtn2 v{0}.8h, v{1}.4s", word: 0x4e216800, keeps: true}
	SHLL   = Op{text: "shll v{0}.4s, v{1}.4h, #16", word: 0x2e613800}
	SHLL2  = Op{text: "shll2 v{0}.4s, v{1}.8h, #16", word: 0x6e613800}
)

// SHL shifts 32-bit lanes to the left.
func SHL(bits int) Op { return shift("shl", 0x4f005400, bits, 32+bits) }

// USHR shifts 32-bit lanes to the right.
func USHR(bits int) Op { return shift("ushr", 0x6f000400, bits, 64-bits) }

// SSHR shifts signed 32-bit lanes to the right.
func SSHR(bits int) Op { return shift("sshr", 0x4f000400, bits, 64-bits) }

func shift(name string, word uint32, bits, field int) Op {
	return Op{text: fmt.Sprintf("%s v{0}.4s, v{1}.4s, #%d", name, bits), word: word | uint32(field)<<16}
}

// doubleBit turns most instructions on float32 into those on float64.
const doubleBit = 1 << 22

// Do applies op to its sources, into d.
func (f *Function) Do(op Op, d V, sources ...V) {
	operands := []operand{{int(d), op.keeps, true, rd}}
	for i, source := range sources {
		operands = append(operands, in(source, []int{rn, rm}[i]))
	}
	arrangement := ".4s"
	if f.Size == 8 && strings.Contains(op.text, ".T") {
		op.word, arrangement = op.word|doubleBit, ".2d"
	}
	f.encode(op.word, strings.ReplaceAll(op.text, ".T", arrangement), operands...)
}

// Fresh is Do into a new register.
func (f *Function) Fresh(op Op, sources ...V) V {
	d := f.V()
	f.Do(op, d, sources...)
	return d
}

// CopyVector sets d to n.
func (f *Function) CopyVector(d, n V) {
	f.encode(ORR.word, "mov v{0}.16b, v{1}.16b", out(d, rd), in(n, rn), in(n, rm))
	f.instrs[len(f.instrs)-1].copies = true
}

// Zero clears d.
func (f *Function) Zero(d V) { f.encode(0x6f00e400, "movi v{0}.2d, #0", out(d, rd)) }

// FirstLane copies the first 32 bits of n to d.
func (f *Function) FirstLane(d X, n V) {
	f.encode(0x1e260000, "fmov w{0}, s{1}", out(d, rd), in(n, rn))
}

// MulAddLane adds to d the product of n and one lane of m.
func (f *Function) MulAddLane(d, n, m V, lane int) {
	word, text := uint32(0x4f801000|lane>>1<<11|lane&1<<21), "fmla v{0}.4s, v{1}.4s, v{2}.s[%d]"
	if f.Size == 8 {
		word, text = uint32(0x4f801000|doubleBit|lane<<11), "fmla v{0}.2d, v{1}.2d, v{2}.d[%d]"
	}
	f.encode(word, fmt.Sprintf(text, lane), inOut(d, rd), in(n, rn), in(m, rm))
}

// Transpose returns the columns of a square, given its rows.
func (f *Function) Transpose(rows []V) []V {
	even, odd := f.Fresh(TRN1, rows[0], rows[1]), f.Fresh(TRN2, rows[0], rows[1])
	if f.Size == 8 {
		return []V{even, odd}
	}
	lowerEven, lowerOdd := f.Fresh(TRN1, rows[2], rows[3]), f.Fresh(TRN2, rows[2], rows[3])
	return []V{f.Fresh(ZIP1D, even, lowerEven), f.Fresh(ZIP1D, odd, lowerOdd), f.Fresh(ZIP2D, even, lowerEven), f.Fresh(ZIP2D, odd, lowerOdd)}
}
