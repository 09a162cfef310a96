package engine

import (
	"cmp"
	"runtime"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/measure"
)

// meter is a compile.Meter that times instructions on a device, and takes the
// medians over the ranks of a job, if it has one.
type meter struct {
	device device.Device
	rule   prim.Rule
	world  *comm.Comm
	// estimates means that nothing is timed.
	estimates bool
}

func (p *Planning) timer(dev device.Device) meter {
	m := meter{device: dev, rule: prim.Rule{Step: 1}, estimates: p.config.FixedLink != nil}
	if p.config.Optimizer != nil {
		m.rule = p.config.Optimizer.Rule()
	}
	return m
}

func (m meter) Time(instrs program.Program, costs *cost.Model) error {
	if m.estimates {
		return nil
	}
	err := measure.Instructions(m.device, instrs, m.rule, costs)
	if m.world != nil { // the others are about to agree on their times
		return midstream(err)
	}
	return err
}

func (m meter) Agree(what string, numbers ...*float64) error {
	if m.world == nil {
		return nil
	}
	return agree.Medians(m.world, what, numbers...)
}

// agree measures, agrees on the measurements with the other ranks, and plans from them.
func (p *Planning) agree(dev device.Device, r *ranks) error {
	timer := p.timer(dev)
	if r.world.WorldSize() == 1 {
		return p.plan(timer, p.compresses(0))
	}
	if err := p.measureLinks(dev, r); err != nil {
		return midstream(err)
	}
	if p.LowRank > 0 {
		difference, err := agree.Compare(r.world, "the comparison of CPUs", []string{runtime.GOARCH, isa.Active().String()}, nil)
		if err != nil {
			return err
		}
		p.UnlikeCPUs = difference != nil
	}
	timer.world = r.world
	failure := p.plan(timer, p.compresses(0))
	if r.abortOn(failure) {
		return failure
	}
	own := p.Compute(&p.Costs)
	slowest, err := agree.Largest(r.world, "measured compute", own)
	if err == nil && own > 0 {
		p.Costs.Straggle = slowest/own - 1
	}
	return cmp.Or(failure, err)
}

func (p *Planning) measureLinks(dev device.Device, r *ranks) error {
	for scope := range program.ScopeCount {
		if group := r.groups[scope]; group == nil || group == r.world && scope != program.World {
			continue
		}
		if fixed := p.config.FixedLink; fixed != nil {
			p.Costs.Links[scope] = *fixed
			continue
		}
		link, err := measure.Link(dev, r.groups, scope, p.Bytes())
		if err != nil {
			return err
		}
		p.Costs.Links[scope] = link.Among(p.hostsOf(scope, 0)) // rank 0's, so that all have the same
	}
	if r.groups[program.Replicas] == r.world {
		p.Costs.Links[program.Replicas] = p.Costs.Links[program.World]
	}
	return nil
}
