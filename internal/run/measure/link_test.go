package measure_test

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/exec"
	"github.com/lockstep/lockstep/internal/run/measure"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// nvlink is a device that only keeps time. Like NCCL's, its collectives reach
// the link's 300 GB/s only when they are large, and half of it at 4 MiB.
type nvlink struct {
	device.Accelerator
	compute, comm clock
}

const peakBytesPerSecond, halfRateBytes = 300e9, 4 << 20

type clock struct{ now time.Time }

func (c *clock) Record(e device.Event) { e.(*clock).now = c.now }
func (c *clock) Time() time.Time       { return c.now }
func (c *clock) Synchronize() error    { return nil }
func (c *clock) Err() error            { return nil }

func (c *clock) Wait(e device.Event) {
	if e.Time().After(c.now) {
		c.now = e.Time()
	}
}

type delay struct {
	stream  *clock
	seconds float64
}

func (d delay) Launch(*program.Step) { d.stream.now = d.stream.now.Add(time.Duration(d.seconds * 1e9)) }

func (*nvlink) Traits() device.Traits                 { return device.Traits{} }
func (d *nvlink) Compute() device.Stream              { return &d.compute }
func (d *nvlink) Comm() device.Stream                 { return &d.comm }
func (*nvlink) NewEvent() (device.Event, error)       { return &clock{}, nil }
func (*nvlink) Free(*device.Block)                    {}
func (*nvlink) Alloc(size int) (*device.Block, error) { return &device.Block{Size: size}, nil }

func (d *nvlink) AllocShared(_ context.Context, size int, _ *comm.Comm) (*device.Block, error) {
	return d.Alloc(size)
}

func (d *nvlink) Compile(*program.Instr, []*device.Arg) (device.Kernel, error) {
	return delay{&d.compute, 50e-6}, nil
}

func (d *nvlink) Collective(in *program.Instr, _ *device.Arg, _ *comm.Comm) (device.Kernel, error) {
	bytes := 4 * float64(in.Out[0].Count())
	return delay{&d.comm, 10e-6 + (bytes+math.Sqrt(bytes*halfRateBytes))/peakBytesPerSecond}, nil
}

func TestTheProbeFindsTheRateOfAFastLink(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		groups := exec.Groups{program.Replicas: handle.Of(group), program.World: handle.Of(group)}
		link, err := measure.Link(&nvlink{}, groups, program.Replicas, 500<<20)
		if rate := 1 / link.PerByte; err != nil || rate < 0.9*peakBytesPerSecond || rate > peakBytesPerSecond || link.Busy > 0.01 {
			t.Errorf("%+v, %v: the rate is %.0f GB/s", link, err, rate/1e9)
		}
	})
}
