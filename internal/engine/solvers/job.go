package solvers

import (
	"sync"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
)

// form says what an operation takes.
type form uint8

const (
	oneTensor form = iota
	twoTensors
	tensorScalar
	scalarTensor
	inverseRoot
	clamped
)

type operation struct {
	form form
	fn   prim.Fn
}

func withScalar(fn prim.Fn, leftTensor bool) operation {
	if leftTensor {
		return operation{tensorScalar, fn}
	}
	return operation{scalarTensor, fn}
}

// job is an operation on plain memory.
type job struct {
	operation
	double    bool
	adds      bool // dst += the result
	dst, a, b []byte
	scalars   [2]float64
}

// newJob reports whether a call is one that vector instructions can do. The job
// overwrites the first operand, or adds to the tensor of WithIncr.
func newJob(c call, options *tensor.OpOpt) (j job, fits bool) {
	j = job{operation: c.operation, double: c.a.Dtype() == tensor.Float64, a: plainMemory(c.a)}
	// The standard engine has rules of its own for a single element.
	if j.a == nil || c.a.Size() < 2 || options.Reuse() != nil {
		return j, false
	}
	like := func(t tensor.Tensor) []byte {
		if t.Dtype() != c.a.Dtype() || !t.Shape().Eq(c.a.Shape()) {
			return nil
		}
		return plainMemory(t)
	}
	j.dst, j.b = j.a, j.a
	if c.b != nil {
		j.b = like(c.b)
	}
	if options.Incr() != nil {
		j.dst, j.adds = like(options.Incr()), true
	}
	for i, scalar := range c.scalars {
		single, isSingle := scalar.(float32)
		double, isDouble := scalar.(float64)
		switch {
		case isSingle && !j.double:
			j.scalars[i] = float64(single)
		case isDouble && j.double:
			j.scalars[i] = double
		case scalar != nil:
			return j, false
		}
	}
	return j, j.b != nil && j.dst != nil
}

const tileBytes = 8 << 10

// runner does a job tile by tile, so that an operation of several kernels passes over memory once.
type runner struct {
	job
	tile    [tileBytes / 8]float64
	scalars [2]float64
}

var (
	runners = sync.Pool{New: func() any { return new(runner) }}
	// flushing has no threads, so any goroutine may use it.
	flushing = workers.New(1)
)

// run does the job. Moments decay into denormal numbers wherever a gradient
// stays zero, and those are a hundred times slower, so a solver's are flushed.
func (j job) run(flush bool) {
	r := runners.Get().(*runner)
	r.job = j
	if flush {
		flushing.Run(1, r)
	} else {
		r.Do(0, 0)
	}
	r.job = job{}
	runners.Put(r)
}

// Do is the whole job.
func (r *runner) Do(_, _ int) {
	if r.double {
		compute[float64](r)
	} else {
		compute[float32](r)
	}
}

func compute[T float32 | float64](r *runner) {
	k := vec.For[T](isa.Active())
	tile, scalars := prim.As[T](prim.Bytes(r.tile[:])), prim.As[T](prim.Bytes(r.scalars[:]))
	first, second := scalars[:1], scalars[1:2]
	first[0], second[0] = T(r.job.scalars[0]), T(r.job.scalars[1])
	dsts, as, bs := prim.As[T](r.dst), prim.As[T](r.a), prim.As[T](r.b)
	for from := 0; from < len(dsts); from += len(tile) {
		to := min(from+len(tile), len(dsts))
		dst, a := dsts[from:to], as[from:to]
		out := dst
		if r.adds {
			out = tile[:len(dst)]
		}
		switch r.form {
		case oneTensor:
			k.Unary(r.fn, out, a)
		case twoTensors:
			k.Binary(r.fn, out, a, bs[from:to])
		case tensorScalar:
			k.Binary(r.fn, out, a, first)
		case scalarTensor:
			k.Binary(r.fn, out, first, a)
		case inverseRoot:
			first[0] = 1
			k.Unary(prim.Sqrt, out, a)
			k.Binary(prim.Div, out, first, out)
		case clamped:
			k.Binary(prim.Max, out, a, first)
			k.Binary(prim.Min, out, out, second)
		}
		if r.adds {
			k.Binary(prim.Add, dst, dst, out)
		}
	}
}
