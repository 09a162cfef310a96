package gemm

import (
	"fmt"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// target is an instruction set and the limits of its tiles, which the engines
// of the package gemm repeat.
type target struct {
	name                string
	bytes               int // in a vector
	registers           int
	rows, vectors, sums int
	// With AVX2 the hardware fetches panels in time, and every instruction counts.
	prefetchesPanels bool
	// A multiply-add of AVX-512 can broadcast its operand, which pays if that is used once.
	broadcastsInPlace bool
}

var (
	avx2   = target{name: "AVX2", bytes: 32, registers: 16, rows: 6, vectors: 3, sums: 12}
	avx512 = target{name: "AVX512", bytes: 64, registers: 32, rows: 8, vectors: 3, sums: 24, prefetchesPanels: true, broadcastsInPlace: true}
)

// tallest returns the rows of the highest tile that has so many vectors.
func (t target) tallest(vectors int) int { return min(t.rows, t.sums/vectors) }

const cacheLine = 64

// less is a predicate of VCMPPS.
const less = U8(0x11)

// gen emits code for one target and element size. Every difference between
// the targets is in this file.
type gen struct {
	*build.Context
	target
	size       int
	structName string
	labels     int
}

func (g *gen) eachType(t target, emit func()) {
	for _, size := range []int{4, 8} {
		g.target, g.size = t, size
		emit()
	}
}

func (g *gen) suffix() string { return fmt.Sprintf("%sF%d", g.name, 8*g.size) }

func (g *gen) label(name string) LabelRef {
	g.labels++
	return LabelRef(fmt.Sprintf("%s%d", name, g.labels))
}

// here places a new label.
func (g *gen) here(name string) LabelRef {
	label := g.label(name)
	g.place(label)
	return label
}

func (g *gen) place(label LabelRef) { g.Label(string(label)) }

// unless emits a body that the given jump skips.
func (g *gen) unless(jump func(Op), body func()) {
	skip := g.label("skip")
	jump(skip)
	body()
	g.place(skip)
}

// choose runs body(n) for the value n, from 1 to most, that count holds. The
// body must not fall through.
func (g *gen) choose(count Mem, most int, body func(n int)) {
	for n := most; n > 1; n-- {
		g.CMPQ(count, U8(n))
		g.unless(g.JNE, func() { body(n) })
	}
	body(1)
}

// move copies a word from memory to memory through AX.
func (g *gen) move(from, to Mem) {
	g.MOVQ(from, reg.RAX)
	g.MOVQ(reg.RAX, to)
}

func (g *gen) vector(i int) reg.VecPhysical {
	spec := reg.S256
	if g.target == avx512 {
		spec = reg.S512
	}
	return reg.Vector.Lookup(reg.Index(i), spec).(reg.VecPhysical)
}

// typed picks the float32 or the float64 form of an instruction.
func typed[F any](g *gen, single, double F) F {
	if g.size == 4 {
		return single
	}
	return double
}

func (g *gen) zero(v Op)              { g.VXORPS(v, v, v) }
func (g *gen) add(ops ...Op)          { typed(g, g.VADDPS, g.VADDPD)(ops...) }
func (g *gen) compare(ops ...Op)      { typed(g, g.VCMPPS, g.VCMPPD)(ops...) }
func (g *gen) broadcast(from, to Op)  { typed(g, g.VBROADCASTSS, g.VBROADCASTSD)(from, to) }
func (g *gen) multiplyAdd(a, b, c Op) { typed(g, g.VFMADD231PS, g.VFMADD231PD)(a, b, c) }

func (g *gen) multiplyAddBroadcast(a, b, c Op) {
	typed(g, g.VFMADD231PS_BCST, g.VFMADD231PD_BCST)(a, b, c)
}

// mask is the last vector register, which setMask and the masked moves use.
func (g *gen) mask() reg.VecPhysical { return g.vector(g.registers - 1) }

// setMask reads the mask that the struct's field of that name points at.
func (g *gen) setMask() {
	g.MOVQ(g.field("mask"), reg.RAX)
	g.VMOVUPS(Mem{Base: reg.RAX}, g.mask())
	if g.target == avx512 {
		typed(g, g.VPTESTMD, g.VPTESTMQ)(g.mask(), g.mask(), reg.K1)
	}
}

func (g *gen) load(from Mem, to Op, masked bool) {
	switch {
	case !masked:
		g.VMOVUPS(from, to)
	case g.target == avx512:
		typed(g, g.VMOVUPS_Z, g.VMOVUPD_Z)(from, reg.K1, to)
	default:
		g.VMASKMOVPS(from, g.mask(), to)
	}
}

func (g *gen) store(from Op, to Mem, masked bool) {
	switch {
	case !masked:
		g.VMOVUPS(from, to)
	case g.target == avx512:
		typed(g, g.VMOVUPS, g.VMOVUPD)(from, reg.K1, to)
	default:
		g.VMASKMOVPS(from, g.mask(), to)
	}
}

// negativeZero fills v with -0.
func (g *gen) negativeZero(v Op) {
	if g.target == avx512 {
		g.VPTERNLOGD(U8(0xff), v, v, v)
	} else {
		g.VPCMPEQD(v, v, v)
	}
	typed(g, g.VPSLLD, g.VPSLLQ)(U8(8*g.size-1), v, v)
}

// relu replaces v with -0 where it is below zero, and else its magnitude.
func (g *gen) relu(v, negativeZero, spare Op) {
	if g.target == avx512 {
		spare = reg.K2
	}
	g.compare(less, negativeZero, v, spare)
	g.VANDNPS(v, negativeZero, v)
	if g.target == avx512 {
		typed(g, g.VMOVAPS, g.VMOVAPD)(negativeZero, spare, v)
	} else {
		g.VBLENDVPS(spare, negativeZero, v, v)
	}
}

// align starts a hot loop on a cache line.
func (g *gen) align() {
	g.Instruction(&ir.Instruction{Opcode: "PCALIGN", Operands: []Op{U8(cacheLine)}})
}
