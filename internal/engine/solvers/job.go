package solvers

import (
	"sync"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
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

// batch is jobs on tensors of one size, which run together tile by tile. Every
// job works element by element, so that gives what running them in turn would.
type batch struct {
	jobs  []job
	watch *Watch // of the parameter that a solver is stepping, or nil for the program's own call
}

const (
	// tileBytes lets a tile of five tensors stay in the first-level cache.
	tileBytes = 4 << 10
	taskBytes = 32 * tileBytes
)

func (b *batch) isWaiting() bool { return len(b.jobs) > 0 }

func (b *batch) add(j job) {
	if b.isWaiting() && len(b.jobs[0].dst) != len(j.dst) {
		b.run()
	}
	b.jobs = append(b.jobs, j)
}

// run does the jobs. Moments decay into denormal numbers wherever a gradient
// stays zero, and those are many times slower, so a solver's are flushed.
func (b *batch) run() {
	if !b.isWaiting() {
		return
	}
	tasks := prim.CeilDiv(len(b.jobs[0].dst), taskBytes)
	if b.watch != nil {
		b.watch.Equipment().Run(tasks, b)
	} else {
		for task := range tasks {
			b.Do(task, 0)
		}
	}
	clear(b.jobs)
	b.jobs = b.jobs[:0]
}

// scratch is a task's own memory, which would escape from its stack.
type scratch struct {
	spare   [tileBytes / 8]float64
	scalars [2]float64
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Do takes a part of the tensors through all the jobs.
func (b *batch) Do(task, _ int) {
	r := scratches.Get().(*scratch)
	defer scratches.Put(r)
	singles, doubles := vec.For[float32](isa.Active()), vec.For[float64](isa.Active())
	end := min((task+1)*taskBytes, len(b.jobs[0].dst))
	for from := task * taskBytes; from < end; from += tileBytes {
		to := min(from+tileBytes, end)
		for i := range b.jobs {
			if j := &b.jobs[i]; j.double {
				computeTile(r, doubles, j, from, to)
			} else {
				computeTile(r, singles, j, from, to)
			}
		}
	}
}

func computeTile[T float32 | float64](r *scratch, k vec.Kernels[T], j *job, from, to int) {
	scalars := prim.As[T](prim.Bytes(r.scalars[:]))
	first, second := scalars[:1], scalars[1:2]
	first[0], second[0] = T(j.scalars[0]), T(j.scalars[1])
	dst, a := prim.As[T](j.dst[from:to]), prim.As[T](j.a[from:to])
	out := dst
	if j.adds {
		out = prim.As[T](prim.Bytes(r.spare[:]))[:len(dst)]
	}
	switch j.form {
	case oneTensor:
		k.Unary(j.fn, out, a)
	case twoTensors:
		k.Binary(j.fn, out, a, prim.As[T](j.b[from:to]))
	case tensorScalar:
		k.Binary(j.fn, out, a, first)
	case scalarTensor:
		k.Binary(j.fn, out, first, a)
	case inverseRoot:
		first[0] = 1
		k.Unary(prim.Sqrt, out, a)
		k.Binary(prim.Div, out, first, out)
	case clamped:
		k.Binary(prim.Max, out, a, first)
		k.Binary(prim.Min, out, out, second)
	}
	if j.adds {
		k.Binary(prim.Add, dst, dst, out)
	}
}
