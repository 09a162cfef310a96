package measure

import (
	"slices"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Probes grow fourfold from the first size until one takes long enough to
// time well, or reaches the largest size.
const (
	firstProbe, largestProbe = 64 << 10, 4 << 20
	longEnough               = 0.015
	// Between GPUs a few megabytes are all latency.
	largestDeviceProbe = 256 << 20
)

// Link times all-reduces in one scope, smaller ones for a small model. All
// ranks of the job call it together, and get the same answer.
func Link(dev device.Device, groups exec.Groups, scope program.Scope, modelBytes int) (cost.Link, error) {
	// Hosts may differ in their ranks, so one that is alone on its own must still join the medians.
	if groups[scope].WorldSize() == 1 && scope < program.LocalRanks {
		return cost.Link{}, nil
	}
	p := &prober{Executor: exec.New(dev, groups), groups: groups, scope: scope}
	defer p.Release()
	limit := min(largestProbe, max(largestProbe/4, modelBytes))
	if !dev.Traits().HostMemory {
		limit = prim.RoundUp(min(largestDeviceProbe, max(largestDeviceProbe/8, modelBytes)), 4)
	}
	p.vector = &program.Buffer{Name: "probe", DType: prim.Float32, Len: limit / 4, Class: program.State}
	if err := p.Share(p.vector, scope); err != nil {
		return cost.Link{}, err
	}
	link := cost.Link{Latency: p.time(5, p.allReduce(4, nil))}
	bytes, seconds := 0, link.Latency
	for next := firstProbe; p.err == nil && bytes < limit && seconds < longEnough; next = min(4*next, limit) {
		took := p.time(2, p.allReduce(next, nil))
		// The slope leaves out the latency, and a shaper's opening burst.
		mean := took / float64(next)
		link.PerByte = min(max((took-seconds)/float64(next-bytes), mean/2), 2*mean)
		bytes, seconds = next, took
	}
	if p.err == nil && bytes > firstProbe {
		link.Busy = p.busyShare(bytes, seconds)
	}
	return link, p.err
}

type prober struct {
	*exec.Executor
	groups exec.Groups
	scope  program.Scope
	vector *program.Buffer
	err    error
}

// allReduce returns a collective with some work between its start and its wait.
func (p *prober) allReduce(bytes int, work program.Program) program.Program {
	start, wait := program.Exchange(&program.Collective{Scope: p.scope, Name: "link probe"}, program.Contiguous(p.vector, 0, bytes/4))
	return slices.Concat(program.Program{start}, work, program.Program{wait})
}

// time returns the median over ranks of the best of a few runs.
func (p *prober) time(runs int, trial program.Program) (best float64) {
	if p.err != nil {
		return 0
	}
	var x *exec.Executable
	x, p.err = p.Load(trial, false)
	for run := 0; run < runs && p.err == nil; run++ {
		p.err = x.Run(&program.Step{}, exec.Kind{}, nil)
		if p.err == nil && (run == 0 || x.Timing().Total.Seconds() < best) {
			best = x.Timing().Total.Seconds()
		}
	}
	if p.err == nil {
		p.err = agree.Medians(p.groups[program.World], "link probe's time", &best)
	}
	return best
}

// busyShare runs a collective beside somewhat more compute, and sees how much
// of the shorter one fails to hide. The compute is many equal products, of which
// the quick ones were not disturbed. They give its time alone from the same run,
// since a core's speed may drift between two runs by more than is looked for.
func (p *prober) busyShare(bytes int, alone float64) float64 {
	const most, runs = 4000, 2
	const longerThanALaunch = 30e-6
	side := 128
	once := p.time(3, productOf(side))
	for !p.Device.Traits().HostMemory && p.err == nil && side < 1024 && once < longerThanALaunch {
		side *= 2
		once = p.time(3, productOf(side))
	}
	count := min(most, 8+int(1.25*alone/max(once, 1e-6)))
	if p.err != nil {
		return 0
	}
	var x *exec.Executable
	x, p.err = p.Load(p.allReduce(bytes, slices.Repeat(productOf(side), count)), true)
	share := 1.0
	for run := 0; run < runs && p.err == nil; run++ {
		p.err = x.Run(&program.Step{}, exec.Kind{}, nil)
		if p.err == nil {
			compute := float64(count) * medianProduct(x)
			share = min(share, max(0, x.Timing().Total.Seconds()-max(alone, compute))/max(min(alone, compute), 1e-9))
		}
	}
	if p.err == nil {
		p.err = agree.Medians(p.groups[program.World], "link probe's share of a core", &share)
	}
	return share
}

func productOf(side int) program.Program {
	matrix := func() program.Operand {
		return program.Contiguous(&program.Buffer{Name: "probe", DType: prim.Float32, Len: side * side, Class: program.State}, 0, side, side)
	}
	return program.Program{{Op: program.MatMul, In: []program.Operand{matrix(), matrix()}, Out: []program.Operand{matrix()}}}
}

func medianProduct(x *exec.Executable) float64 {
	var times []float64
	for span := range x.ComputeSpans() {
		if span.Instr.Op == program.MatMul {
			times = append(times, span.End.Sub(span.Start).Seconds())
		}
	}
	slices.Sort(times)
	return times[len(times)/2]
}
