package cpu

import (
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
)

type fakeGroup struct {
	polled bool
	tends  int
}

func (g *fakeGroup) StartPolled(*comm.Request) { g.polled = true }
func (g *fakeGroup) Poll()                     { g.polled, g.tends = true, g.tends+1 }
func (g *fakeGroup) HandOver()                 { g.polled = false }

type kernelFunc func()

func (f kernelFunc) Launch(*program.Step) { f() }

func TestShortKernelsAreTendedAtIntervals(t *testing.T) {
	const kernel, kernels = pollEvery / 10, 100
	var poller poller
	group, now := &fakeGroup{}, time.Now()
	poller.start(group, nil)
	poller.start(group, nil)
	for range kernels {
		poller.before(now, kernel)
		now = now.Add(kernel)
	}
	if !group.polled || group.tends != kernels/10 {
		t.Errorf("got %+v, want it polled %d times and never handed over", group, kernels/10)
	}
}

func TestUnknownAndLongKernelsRunBesideTheGoroutine(t *testing.T) {
	var poller poller
	group := &fakeGroup{}
	long := &polledKernel{poller: &poller, Kernel: kernelFunc(func() {
		if time.Sleep(2 * longKernel); group.polled {
			t.Error("nothing moved the data during a long kernel")
		}
	})}
	for range 2 {
		poller.start(group, nil)
		long.Launch(nil)
	}
	if poller.before(time.Now(), pollEvery); !group.polled {
		t.Error("a short kernel did not take the work back")
	}
}

func TestNoGroupIsLeftUntended(t *testing.T) {
	d := &cpu{}
	awaited, other := &fakeGroup{}, &fakeGroup{}
	d.poller.start(awaited, nil)
	d.poller.start(other, nil)
	if d.poller.handOver(awaited); !awaited.polled || other.polled {
		t.Errorf("during a wait: the awaited group is %+v, the other %+v", awaited, other)
	}
	if err := d.Compute().Synchronize(); err != nil {
		t.Fatal(err)
	}
	if d.poller.before(time.Now(), pollEvery); awaited.polled || other.polled {
		t.Errorf("after the run: the groups are %+v and %+v", awaited, other)
	}
}
