// Package workers runs the tasks of one kernel on a fixed set of threads.
package workers

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// Job is work that comes in numbered tasks. Any worker may get any task, so a
// result must not depend on worker, which serves only to find scratch memory.
type Job interface {
	Do(task, worker int)
}

const cacheLine = 64

// Pool is a set of threads. One goroutine at a time calls its methods, except
// that a task may call Scratch for its own worker.
//
// Go's atomics are sequentially consistent, also on Arm, and the pool relies on no
// other order. What the caller wrote reaches a worker because that claims a task
// from a hand that was dealt afterwards; what a task wrote, in assembly or not,
// reaches the caller through pending.
type Pool struct {
	workers []worker
	shared  []byte
	job     Job // set before tasks are dealt, and read only after claiming one
	started bool
	stopped sync.WaitGroup

	_       cpu.CacheLinePad
	round   atomic.Uint64 // counts the jobs that were dealt
	closed  atomic.Bool
	_       cpu.CacheLinePad
	pending atomic.Int64 // tasks that have not finished
	_       cpu.CacheLinePad
}

type worker struct {
	scratch []byte
	bell    bell
	_       cpu.CacheLinePad
	hand    hand
	_       cpu.CacheLinePad
}

// New returns a pool of at least one thread, the caller's included. It raises
// GOMAXPROCS if that is too low for all of them to run.
func New(threads int) *Pool {
	p := &Pool{workers: make([]worker, max(threads, 1))}
	cores.Admit(threads)
	for id := range p.workers {
		p.workers[id].bell.ring = make(chan struct{}, 1)
	}
	return p
}

// start is left to the first job that needs the threads. Until then they would
// only spin, on cores that the compiler and the collector could use.
func (p *Pool) start() {
	p.started = true
	for id := 1; id < len(p.workers); id++ {
		p.stopped.Go(func() { p.serve(id) })
	}
}

// Threads returns the number of workers.
func (p *Pool) Threads() int { return len(p.workers) }

// tasksPerThread lets threads end together although one of them is held up.
const tasksPerThread = 16

// Tasks returns how many tasks to make of work that is worth at most limit.
func (p *Pool) Tasks(limit int) int {
	threads := len(p.workers)
	if threads == 1 || limit <= threads {
		return max(1, min(limit, threads))
	}
	return threads * min(limit/threads, tasksPerThread)
}

// Run does tasks 0 to tasks-1 and returns when all have finished. The caller
// is worker 0. On amd64 and arm64 tasks treat denormal numbers as zero, which the
// caller's own code goes on not doing. Run allocates nothing, and a task may not call it.
func (p *Pool) Run(tasks int, job Job) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer setFloatMode(flushDenormals())

	hands := min(tasks, len(p.workers))
	if hands <= 1 {
		for task := range tasks {
			job.Do(task, 0)
		}
		return
	}
	if !p.started {
		p.start()
	}
	p.job = job
	p.pending.Store(int64(tasks))
	// Runs of neighbouring tasks keep the same data in the same core's cache
	// from one kernel to the next.
	for id := range hands {
		p.workers[id].hand.deal(tasks*id/hands, tasks*(id+1)/hands)
	}
	p.round.Add(1)
	for id := 1; id < hands; id++ {
		p.workers[id].bell.wake()
	}
	p.work(0)
	p.workers[0].bell.await(func() bool { return p.pending.Load() == 0 })
}

// Scratch returns one worker's memory, aligned to 64 bytes and holding
// anything. It is valid until the next call for that worker.
func (p *Pool) Scratch(worker, bytes int) []byte { return reserve(&p.workers[worker].scratch, bytes) }

// Reserve grows every worker's scratch memory, so that one which gets no task
// now does not allocate in a later step.
func (p *Pool) Reserve(bytes int) {
	for worker := range p.workers {
		p.Scratch(worker, bytes)
	}
}

// Shared is like Scratch, for memory that all tasks of a job see. Call it
// before Run.
func (p *Pool) Shared(bytes int) []byte { return reserve(&p.shared, bytes) }

// Close ends the threads. It may be called more than once.
func (p *Pool) Close() {
	p.closed.Store(true)
	p.round.Add(1)
	for id := 1; id < len(p.workers); id++ {
		p.workers[id].bell.wake()
	}
	p.stopped.Wait()
}

func (p *Pool) serve(id int) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer setFloatMode(flushDenormals())
	for {
		seen := p.round.Load()
		if p.closed.Load() {
			return
		}
		p.work(id)
		p.workers[id].bell.await(func() bool { return p.round.Load() != seen })
	}
}

// work does the worker's own tasks and then those that others have not begun,
// so that no job waits for a thread that is asleep or has lost its core.
func (p *Pool) work(id int) {
	done := int64(0)
	for i := range p.workers {
		hand := &p.workers[(id+i)%len(p.workers)].hand
		for task, ok := hand.take(i == 0); ok; task, ok = hand.take(i == 0) {
			p.job.Do(task, id)
			done++
		}
	}
	if done > 0 && p.pending.Add(-done) == 0 {
		p.workers[0].bell.wake()
	}
}

// hand is the range of tasks that a worker has yet to begin.
type hand struct {
	span atomic.Uint64 // the end in the high half, the start in the low
}

func (h *hand) deal(start, end int) { h.span.Store(uint64(end)<<32 | uint64(start)) }

// take claims the first task for the hand's owner, and the last for others.
func (h *hand) take(owner bool) (task int, ok bool) {
	for {
		span := h.span.Load()
		start, end := int(uint32(span)), int(span>>32)
		switch {
		case start == end:
			return 0, false
		case owner && h.span.CompareAndSwap(span, span+1):
			return start, true
		case !owner && h.span.CompareAndSwap(span, span-1<<32):
			return end - 1, true
		}
	}
}

func reserve(memory *[]byte, bytes int) []byte {
	if len(*memory) < bytes {
		fresh := make([]byte, bytes+cacheLine)
		*memory = fresh[-uintptr(unsafe.Pointer(&fresh[0]))%cacheLine:]
	}
	return (*memory)[:bytes]
}
