package pointwise

import (
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// piece is the elements in one item of a vectorSite. It is a whole number of
// cache lines, so that tasks seldom write to the same one.
const piece = 1024

// vectorSite is the site of a kernel that works along contiguous vectors.
type vectorSite struct {
	site
	length int
}

func newVectorSite(instr *program.Instr, at site, workPerElement int) vectorSite {
	length := instr.Out[0].Count()
	at.divide(prim.CeilDiv(length, piece), length*workPerElement)
	return vectorSite{at, length}
}

// span returns the elements of one task.
func (s *vectorSite) span(task int) (from, to int) {
	from, to = s.share(task)
	return from * piece, min(to*piece, s.length)
}

type random[T vec.Float] struct {
	vectorSite
	set          *vec.Set
	distribution prim.Distribution
	stream, key  uint64
}

func newRandom[T vec.Float](instr *program.Instr, at site, level isa.Level) *random[T] {
	set := vec.SetFor(instr.Out[0].DType(), level)
	return &random[T]{vectorSite: newVectorSite(instr, at, 16), set: set, distribution: instr.Distribution, stream: instr.Stream}
}

func (k *random[T]) Launch(step *program.Step) {
	k.key = step.Key(k.stream)
	k.pool.Run(k.tasks, k)
}

func (k *random[T]) Do(task, _ int) {
	from, to := k.span(task)
	out := prim.As[T](k.memory(0))[:to]
	if k.distribution == prim.Uniform {
		k.set.Uniform(vec.Tile{At: unsafe.Pointer(&out[from])}, 1, to-from, k.key, from, 0)
		return
	}
	for i := from; i < to; i++ {
		out[i] = T(k.distribution.Draw(k.key, uint64(i)))
	}
}

type convert struct {
	vectorSite
	set         *vec.Set
	float, half prim.DType
	narrows     bool
}

const pieceBytes = piece * 4 // of float32

func newConvert(instr *program.Instr, at site, level isa.Level) (device.Kernel, error) {
	from, to := instr.In[0].DType(), instr.Out[0].DType()
	k := &convert{vectorSite: newVectorSite(instr, at, 1), set: vec.SetFor(prim.Float32, level), float: to, half: from}
	if from.IsFloat() {
		k.float, k.half, k.narrows = from, to, true
	}
	if !k.float.IsFloat() || k.half != prim.Float16 && k.half != prim.BFloat16 {
		return nil, fmt.Errorf("it converts %v to %v, and must go between a float type and a half type", from, to)
	}
	k.pool.Reserve(pieceBytes)
	return k, nil
}

func (k *convert) Launch(*program.Step) { k.pool.Run(k.tasks, k) }

func (k *convert) Do(task, worker int) {
	from, to := k.span(task)
	floats, halves := k.memory(1), k.memory(0)
	if k.narrows {
		floats, halves = halves, floats
	}
	if k.float == prim.Float32 {
		k.convert(prim.As[float32](floats)[from:to], prim.As[uint16](halves)[from:to])
		return
	}
	for ; from < to; from += piece {
		doubles := prim.As[float64](floats)[from:min(from+piece, to)]
		singles := prim.As[float32](k.pool.Scratch(worker, pieceBytes))[:len(doubles)]
		if k.narrows {
			cast(singles, doubles)
		}
		k.convert(singles, prim.As[uint16](halves)[from:][:len(singles)])
		if !k.narrows {
			cast(doubles, singles)
		}
	}
}

func (k *convert) convert(singles []float32, halves []uint16) {
	if k.narrows {
		k.set.Narrow(k.half, halves, singles)
	} else {
		k.set.Widen(k.half, singles, halves)
	}
}

func cast[To, From vec.Float](dst []To, src []From) {
	for i, x := range src {
		dst[i] = To(x)
	}
}
