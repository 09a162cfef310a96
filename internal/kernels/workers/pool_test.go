package workers

import (
	"math"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type jobFunc func(task, worker int)

func (f jobFunc) Do(task, worker int) { f(task, worker) }

func TestEachTaskRunsOnceAndEachWorkerAlone(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, threads := range []int{1, 2, 5} {
		pool := New(threads)
		busy := make([]atomic.Bool, threads)
		for round := range 2000 {
			runs := make([]int, random.IntN(12))
			pool.Run(len(runs), jobFunc(func(task, worker int) {
				if busy[worker].Swap(true) {
					t.Errorf("worker %d has two tasks at once", worker)
				}
				if round%200 == 0 {
					time.Sleep(2 * spinFor * time.Duration(task%3)) // puts the others to sleep
				}
				runs[task]++
				busy[worker].Store(false)
			}))
			for task, count := range runs {
				if count != 1 {
					t.Fatalf("%d threads: task %d of %d ran %d times", threads, task, len(runs), count)
				}
			}
		}
		pool.Close()
		pool.Close()
	}
}

var denormal = math.Float32frombits(1 << 10)

func TestSleepingWorkersWakeAndFlushDenormals(t *testing.T) {
	pool := New(3)
	defer pool.Close()
	time.Sleep(20 * spinFor)
	var together sync.WaitGroup
	together.Add(3)
	pool.Run(3, jobFunc(func(_, worker int) {
		together.Done()
		together.Wait()
		if runtime.GOARCH == "amd64" && math.Float32bits(denormal*2) != 0 {
			t.Errorf("worker %d computes with denormals", worker)
		}
	}))
	if math.Float32bits(denormal*2) == 0 {
		t.Error("the caller still flushes denormals after Run")
	}
}

func TestRunAllocatesNothing(t *testing.T) {
	pool := New(2)
	defer pool.Close()
	job := jobFunc(func(_, worker int) { pool.Scratch(worker, 100)[99]++ })
	pool.Scratch(0, 100)
	pool.Scratch(1, 100)
	if n := testing.AllocsPerRun(200, func() { pool.Run(4, job) }); n != 0 {
		t.Errorf("%v allocations a run", n)
	}
}

func TestMemoryIsAlignedAndGrows(t *testing.T) {
	pool := New(1)
	defer pool.Close()
	for _, size := range []int{1, 100, 7, 100_000} {
		for _, memory := range [][]byte{pool.Scratch(0, size), pool.Shared(size)} {
			if len(memory) != size || uintptr(unsafe.Pointer(&memory[0]))%64 != 0 {
				t.Errorf("asked for %d bytes, got %d at %p", size, len(memory), memory)
			}
		}
	}
}
