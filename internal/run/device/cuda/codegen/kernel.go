package codegen

import (
	"embed"
	"fmt"
	"math"
	"math/bits"
	"strings"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Threads is the size of every kernel's blocks.
const Threads = 256

// narrowLimit bounds what 32-bit indices are used for. It leaves them room to
// step past an end.
const narrowLimit = 1 << 30

//go:embed kernels
var files embed.FS

// Kernel is one launch of a one-dimensional grid.
type Kernel struct {
	// Name is the function that Source defines.
	Name   string
	Source string
	Blocks int
	Params []Param

	builder *builder
}

// Param is an 8-byte argument: the address Ref if that is set, or the result
// of OfStep if that is, or the address of a copy of Table on the GPU, or else
// Bits. A narrower argument is in the low bytes.
type Param struct {
	Bits   uint64
	Ref    *Ref
	OfStep func(*program.Step) uint64
	Table  []Param

	ctype, name string
	// key is all that OfStep depends on other than the step.
	key uint64
}

// Unit completes a kernel's Source into a translation unit, which includes no
// header.
func Unit(source string) string {
	const constants = "#define THREADS %d\n#define UNROLL %d\n#define GELU_LINEAR %v\n#define GELU_CUBIC %v\n#define GELU_FLAT %v\n"
	return fmt.Sprintf(constants+"%s\n%s", Threads, unroll, prim.GELULinear, prim.GELUCubic, prim.GELUFlat, text("prelude.cuh"), source)
}

func text(name string) string {
	content, err := files.ReadFile("kernels/" + name)
	if err != nil {
		panic(err) // the names are constants of this package
	}
	return string(content)
}

var cTypes = map[prim.DType]string{
	prim.Float32: "float", prim.Float64: "double", prim.Float16: "Half", prim.BFloat16: "BFloat", prim.Int64: "i64",
}

// builder writes a kernel, declaring each parameter together with its value so
// that the two cannot disagree. In the source, T is the float type, I the index
// type, and block the block's number.
type builder struct {
	name   string
	dtype  prim.DType
	wide   bool
	params []Param
	body   strings.Builder
}

func (b *builder) line(format string, args ...any) { fmt.Fprintf(&b.body, format+"\n", args...) }

func (b *builder) param(ctype, name string, value Param) {
	value.ctype, value.name = ctype, name
	b.params = append(b.params, value)
}

// reach notes that indices go up to n.
func (b *builder) reach(n int) { b.wide = b.wide || n >= narrowLimit }

func (b *builder) integer(name string, n int) {
	b.reach(n)
	b.param("I", name, Param{Bits: uint64(n)})
}

// divisor declares an integer that PEEL can divide by.
func (b *builder) divisor(name string, n int) {
	b.integer(name, n)
	b.param("u64", name+"_magic", Param{Bits: magic(n)})
}

// magic packs the multiplier and shift that divide a 31-bit number by d
// (Granlund and Montgomery, 1994). Kernels with 64-bit indices ignore it.
func magic(d int) uint64 {
	if d >= narrowLimit {
		return 0
	}
	shift := uint64(bits.Len(uint(d - 1)))
	return shift<<32 | ((1<<shift-uint64(d))<<32/uint64(d) + 1)
}

func (b *builder) pointer(name string, v view) {
	b.reach(v.span())
	b.param(cTypes[v.dtype]+"*", name, Param{Ref: &v.Ref})
}

// optionalPointer declares a pointer to floats, which is null if v is nil.
func (b *builder) optionalPointer(name string, v *view) {
	if v == nil {
		b.param(cTypes[b.dtype]+"*", name, Param{})
		return
	}
	b.pointer(name, *v)
}

// ofStep declares a value that may change from step to step. Kernels share a
// launch, and then this value, only if their keys are equal.
func (b *builder) ofStep(ctype, name string, key uint64, value func(*program.Step) uint64) {
	b.param(ctype, name, Param{OfStep: value, key: key})
}

// adds declares whether an output in the mode is added to in this step.
func (b *builder) adds(name string, mode program.Mode) {
	b.flag(name, uint64(mode), func(step *program.Step) bool { return step.Adds(mode) })
}

func (b *builder) flag(name string, key uint64, holds func(*program.Step) bool) {
	b.ofStep("int", name, key, func(step *program.Step) uint64 {
		if holds(step) {
			return 1
		}
		return 0
	})
}

// randomKey declares the generator key of a stream.
func (b *builder) randomKey(stream uint64) {
	b.ofStep("u64", "key", stream, func(step *program.Step) uint64 { return step.Key(stream) })
}

// FloatBits returns x as an argument of the given float type.
func FloatBits(dtype prim.DType, x float64) uint64 {
	if dtype == prim.Float32 {
		return uint64(math.Float32bits(float32(x)))
	}
	return math.Float64bits(x)
}

// launch adds the kernel to the plan.
func (p *Plan) launch(b *builder, blocks int) {
	p.Calls = append(p.Calls, Call{Kernel: b.kernel(blocks, b.params, "const u32 block = blockIdx.x;\n")})
}

// kernel completes the source, as a function of params that begins with opening.
func (b *builder) kernel(blocks int, params []Param, opening string) *Kernel {
	index := "int"
	if b.wide {
		index = "i64"
	}
	decls := make([]string, len(params))
	for i, param := range params {
		decls[i] = param.ctype + " " + param.name
	}
	source := fmt.Sprintf("typedef %s T;\ntypedef %s I;\nextern \"C\" __global__ void __launch_bounds__(THREADS) %s(%s) {\n%s%s}\n",
		cTypes[b.dtype], index, b.name, strings.Join(decls, ", "), opening, b.body.String())
	return &Kernel{Name: b.name, Source: source, Blocks: blocks, Params: params, builder: b}
}

// launchEach runs the file named after the kernel in one thread for each
// point below count.
func (p *Plan) launchEach(b *builder, count int) {
	b.integer("points", count)
	b.line("I point = (I)block * THREADS + (I)threadIdx.x;")
	b.line("if (point >= points) return;")
	b.body.WriteString(text(b.name + ".cu"))
	p.launch(b, prim.CeilDiv(count, Threads))
}
