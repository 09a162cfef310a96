package cpu

import (
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
)

type fakeGroup struct {
	tended bool
	tends  int
}

func (g *fakeGroup) StartTended(*comm.Request) { g.tended = true }
func (g *fakeGroup) Tend()                     { g.tended, g.tends = true, g.tends+1 }
func (g *fakeGroup) HandOver()                 { g.tended = false }

type kernelFunc func()

func (f kernelFunc) Launch(*program.Step) { f() }

func TestShortKernelsAreTendedAtIntervals(t *testing.T) {
	const kernel, kernels = tendEvery / 10, 100
	var tender tender
	group, now := &fakeGroup{}, time.Now()
	tender.start(group, nil)
	tender.start(group, nil)
	for range kernels {
		tender.before(now, kernel)
		now = now.Add(kernel)
	}
	if !group.tended || group.tends != kernels/10 {
		t.Errorf("got %+v, want it tended %d times and never handed over", group, kernels/10)
	}
}

func TestUnknownAndLongKernelsRunBesideTheGoroutine(t *testing.T) {
	var tender tender
	group := &fakeGroup{}
	long := &tendedKernel{tender: &tender, Kernel: kernelFunc(func() {
		if time.Sleep(2 * longKernel); group.tended {
			t.Error("nothing moved the data during a long kernel")
		}
	})}
	for range 2 {
		tender.start(group, nil)
		long.Launch(nil)
	}
	if tender.before(time.Now(), tendEvery); !group.tended {
		t.Error("a short kernel did not take the work back")
	}
}

func TestNoGroupIsLeftUntended(t *testing.T) {
	d := &cpu{}
	awaited, other := &fakeGroup{}, &fakeGroup{}
	d.tender.start(awaited, nil)
	d.tender.start(other, nil)
	if d.tender.handOver(awaited); !awaited.tended || other.tended {
		t.Errorf("during a wait: the awaited group is %+v, the other %+v", awaited, other)
	}
	if err := d.Compute().Synchronize(); err != nil {
		t.Fatal(err)
	}
	if d.tender.before(time.Now(), tendEvery); awaited.tended || other.tended {
		t.Errorf("after the run: the groups are %+v and %+v", awaited, other)
	}
}
