package comm_test

import (
	"errors"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/kernels/cores"
	"github.com/lockstep/lockstep/internal/prim"
)

func testConfig(t *testing.T, getenv func(string) string) comm.Config {
	job, err := environ.Read(getenv)
	must(t, err)
	return comm.Config{Job: job, Backend: comm.Auto, JoinTimeout: time.Minute, PeerTimeout: 10 * time.Second, CollectiveTimeout: time.Hour,
		Logger: zerolog.Nop()}
}

func sumOf(data []float32) *comm.Request {
	return &comm.Request{Kind: comm.AllReduce, Data: prim.Bytes(data)}
}

func filled(n int, value float32) []float32 { return slices.Repeat([]float32{value}, n) }

func expectAll(t *testing.T, data []float32, want float32) {
	t.Helper()
	if at := slices.IndexFunc(data, func(x float32) bool { return x != want }); at >= 0 {
		t.Fatalf("element %d of %d is %v, want %v", at, len(data), data[at], want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

func TestQueue(t *testing.T) {
	everyBackend(t, 3, func(t *testing.T, c *comm.Comm) {
		t.Run("requests finish with nobody waiting", func(t *testing.T) {
			data := filled(1<<20, 1)
			r := sumOf(data)
			c.Start(r)
			eventually(t, "the request is done", r.Done)
			expectAll(t, data, 3)
		})
		t.Run("thousands may be queued", func(t *testing.T) {
			data := filled(3000, 1)
			requests := make([]*comm.Request, len(data))
			for i := range requests {
				requests[i] = sumOf(data[i : i+1])
				c.Start(requests[i])
			}
			for _, r := range slices.Backward(requests) {
				must(t, c.Wait(t.Context(), r))
			}
			expectAll(t, data, 3)
		})
		t.Run("requests on the same memory see each other's results", func(t *testing.T) {
			data := filled(300_000, 1)
			var last *comm.Request
			for _, kind := range []comm.Kind{comm.AllReduce, comm.ReduceScatter, comm.AllGather, comm.AllReduce} {
				last = &comm.Request{Kind: kind, Data: prim.Bytes(data)}
				c.Start(last)
			}
			must(t, c.Wait(t.Context(), last))
			expectAll(t, data, 27)
		})
		t.Run("a rank that is ahead does not hold up one that waits", func(t *testing.T) {
			first, second := filled(1<<20, 1), filled(1<<20, 2)
			a, b := sumOf(first), sumOf(second)
			c.Start(a)
			if c.Rank() == 0 {
				must(t, c.Wait(t.Context(), a))
			}
			c.Start(b)
			must(t, errors.Join(c.Wait(t.Context(), b), c.Wait(t.Context(), a)))
			expectAll(t, first, 3)
			expectAll(t, second, 6)
		})
		t.Run("several goroutines may wait", func(t *testing.T) {
			data := filled(1<<20, 1)
			r := sumOf(data)
			c.Start(r)
			var waiters sync.WaitGroup
			for range 4 {
				waiters.Go(func() {
					if err := c.Wait(t.Context(), r); err != nil || data[len(data)-1] != 3 {
						t.Error(data[len(data)-1], err)
					}
				})
			}
			waiters.Wait()
		})
		t.Run("a steady step allocates nothing", func(t *testing.T) {
			if c.Transport() == "shm+tcp" {
				t.Skip("crypto/tls allocates a few bytes for each record that it reads")
			}
			small, large := sumOf(make([]float32, 100)), sumOf(make([]float32, 20_000))
			half := &comm.Request{Kind: comm.AllReduce, Elem: comm.BFloat16, Op: comm.Mean, Data: make([]byte, 4000)}
			step := func() {
				c.Start(large)
				c.Start(small)
				must(t, errors.Join(c.Do(t.Context(), half), c.Wait(t.Context(), large), c.Wait(t.Context(), small)))
			}
			// The runtime allocates now and then, until its threads and wait queues have warmed up.
			const steps = 10
			fewest := uint64(math.MaxUint64)
			for range 20 {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				for range steps {
					step()
				}
				runtime.ReadMemStats(&after)
				fewest = min(fewest, after.Mallocs-before.Mallocs)
			}
			if fewest >= steps {
				t.Errorf("%d allocations in %d steps, at best", fewest, steps)
			}
		})
	})
}

func TestSharedBuffersOutliveTheGroup(t *testing.T) {
	everyBackend(t, 2, func(t *testing.T, c *comm.Comm) {
		var kept [][]float32
		for i := range 2 {
			buf, release, err := c.Share(t.Context(), 3<<20+4)
			must(t, err)
			if uintptr(unsafe.Pointer(&buf[0]))%uintptr(os.Getpagesize()) != 0 || len(buf) != 3<<20+4 {
				t.Fatalf("got %d bytes at %p", len(buf), buf)
			}
			data := prim.As[float32](buf)
			expectAll(t, data, 0)
			copy(data, filled(len(data), 2))
			r := sumOf(data)
			c.Start(r)
			if i == 0 {
				release() // it must wait for r
				release()
			}
			must(t, c.Wait(t.Context(), r))
			kept = append(kept, data)
		}
		must(t, c.Close())
		runtime.GC()
		for _, data := range kept {
			expectAll(t, data, 4)
			clear(data)
		}
		if maps, _ := os.ReadFile("/proc/self/maps"); strings.Contains(string(maps), "memfd:lockstep") {
			t.Errorf("shared memory is still mapped:\n%s", maps)
		}
	})
}

func TestSplit(t *testing.T) {
	everyBackend(t, 4, func(t *testing.T, c *comm.Comm) {
		rows, err := c.Split(t.Context(), c.Rank()/2)
		must(t, err)
		columns, err := c.Split(t.Context(), c.Rank()%2)
		must(t, err)
		alone, err := rows.Split(t.Context(), c.Rank())
		must(t, err)
		if rows.Rank() != c.Rank()%2 || columns.Rank() != c.Rank()/2 || rows.WorldSize() != 2 || alone.Transport() != "none" {
			t.Fatalf("row rank %d of %d, column rank %d, alone over %s", rows.Rank(), rows.WorldSize(), columns.Rank(), alone.Transport())
		}
		runTrials(t, columns, 1, 4, 50_000)

		// The subgroup finishes while the whole group's collective cannot.
		everyone, row := filled(1, 1), filled(1, float32(c.Rank()))
		blocked := sumOf(everyone)
		if rows.Rank() == 0 {
			c.Start(blocked)
		}
		must(t, rows.Do(t.Context(), sumOf(row)))
		expectAll(t, row, float32(1+c.Rank()/2*4))
		if rows.Rank() != 0 {
			c.Start(blocked)
		}
		must(t, c.Wait(t.Context(), blocked))
		expectAll(t, everyone, 4)

		must(t, rows.Close())
		if !errors.Is(alone.Err(), fault.ErrClosed) {
			t.Errorf("a subgroup of a closed group has the error %v", alone.Err())
		}
		must(t, c.Do(t.Context(), sumOf(everyone)))
	})
}

func TestSoakHoldsResourcesFlat(t *testing.T) {
	steps := 2_000
	if os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
		steps = 100_000
	}
	over(t, "shm+tcp", 3, func(t *testing.T, c *comm.Comm) {
		type usage struct{ goroutines, descriptors int }
		measure := func() (usage, uint64) {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			descriptors, _ := os.ReadDir("/proc/self/fd")
			return usage{runtime.NumGoroutine(), len(descriptors)}, stats.HeapAlloc
		}
		data := make([]float32, 64)
		r := sumOf(data)
		run := func(steps int) {
			for step := range steps {
				data[0] = float32(step)
				c.Start(r)
				if err := c.Wait(t.Context(), r); err != nil || data[0] != float32(3*step) {
					t.Fatal(step, data[0], err)
				}
				if step%500 == 0 {
					sub, err := c.Split(t.Context(), 0)
					must(t, err)
					_, _, err = sub.Share(t.Context(), 4096)
					must(t, errors.Join(err, sub.Close()))
				}
			}
		}
		run(100)
		before, heapBefore := measure()
		run(steps)
		after, heapAfter := measure()
		if after.goroutines > before.goroutines || after.descriptors > before.descriptors || heapAfter > heapBefore+512<<10 {
			t.Errorf("%+v and %d bytes became %+v and %d bytes", before, heapBefore, after, heapAfter)
		}
		rendezvousByFile(t, c, "measured")
	})
}

func TestHeartbeatsDoNotAllocate(t *testing.T) {
	t.Setenv("DDP_PEER_TIMEOUT", "3s") // a beat every 300 ms
	over(t, "tcp", 2, func(t *testing.T, c *comm.Comm) {
		eventually(t, "two beats pass with no allocation", func() bool {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			time.Sleep(650 * time.Millisecond)
			runtime.ReadMemStats(&after)
			return after.Mallocs == before.Mallocs
		})
		must(t, c.Do(t.Context(), sumOf(nil)))
	})
}

func TestGroupsBorrowProcessors(t *testing.T) {
	t.Setenv("GOMAXPROCS", "1")
	over(t, "tcp", 2, func(t *testing.T, c *comm.Comm) {
		if runtime.GOMAXPROCS(0) == 1 || cores.ForKernels() != 1 {
			t.Errorf("GOMAXPROCS is %d, of which %d compute", runtime.GOMAXPROCS(0), cores.ForKernels())
		}
		if must(t, c.Close()); runtime.GOMAXPROCS(0) != 1 {
			t.Errorf("GOMAXPROCS is %d after Close", runtime.GOMAXPROCS(0))
		}
	})
}
