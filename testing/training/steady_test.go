package training

import (
	"math"
	"os"
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/ddp"
)

// spin makes steps on the data that is bound, since binding more allocates.
func (tr *trainer) spin(count int) {
	for range count {
		if err := tr.vm.RunAll(); err != nil {
			tr.Fatal(err)
		}
		tr.vm.Reset()
		if err := tr.update(); err != nil {
			tr.Fatal(err)
		}
	}
}

func TestSteadyStepAllocatesNothing(t *testing.T) {
	all := checks{}
	for name, v := range map[string]variant{
		"own optimizer":   {},
		"in the plan":     {true, []ddp.Option{ddp.WithClipNorm(1), ddp.WithThreads(2)}},
		"uneven, synced":  {true, []ddp.Option{ddp.WithUnevenData(), ddp.WithSyncBatchNorm()}},
		"fp16":            {false, []ddp.Option{ddp.WithCompression(ddp.Float16)}},
		"PowerSGD":        {false, []ddp.Option{ddp.WithPowerSGD(1, 2)}},
		"sharded state":   {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}},
		"sharded weights": {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
	} {
		all[name] = func(j *job) {
			tr := j.startVariant(design{batch: 4, single: true, norm: true, dropout: true}.build(), j.adam(), v, smallBuckets)
			tr.train(0, 3)
			// Heartbeats and the runtime allocate now and then, but not in every window.
			least := uint64(math.MaxUint64)
			for range 20 {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				tr.spin(5)
				runtime.ReadMemStats(&after)
				least = min(least, after.Mallocs-before.Mallocs)
			}
			if least > 0 {
				j.Errorf("five steps allocate at least %d times", least)
			}
		}
	}
	for _, backend := range transports {
		t.Run(string(backend), func(t *testing.T) { onRanks(t, 2, backend, all) })
	}
}

type usage struct {
	heap                    int64
	goroutines, descriptors int
}

func measure() usage {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	descriptors, _ := os.ReadDir("/dev/fd") // none where the system has no such list
	return usage{int64(memory.HeapAlloc), runtime.NumGoroutine(), len(descriptors)}
}

func (j *job) wantFlat(before usage) {
	j.Helper()
	const slack = 64 << 10 // under a byte a step in the long run
	if after := measure(); after.heap > before.heap+slack || after.goroutines > before.goroutines || after.descriptors > before.descriptors {
		j.Errorf("usage grew from %+v to %+v", before, after)
	}
}

func TestSoak(t *testing.T) {
	count := 1000
	if os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
		count = 100_000
	}
	for _, backend := range transports {
		t.Run(string(backend), func(t *testing.T) {
			onRanks(t, 2, backend, checks{"steps": func(j *job) {
				tr := j.start(design{batch: 2, single: true}, ddp.WithBucketCap(1024), ddp.WithOptimizer(j.adam()))
				tr.train(0, 200)
				before := measure()
				for step := range count / 100 {
					j.ok(tr.feed(tr.share(step)))
					tr.spin(100)
					_, err := tr.vm.Average(1, tr.lastLoss())
					j.ok(err)
				}
				j.wantFlat(before)
				j.wantOnAllRanks(tr.weights())
			}})
		})
	}
}
