package engine

import (
	"fmt"
	"runtime/debug"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/measure"
)

// Planning drives the compiler: it supplies the model and the measured costs.
type Planning struct {
	*planner.Planner
	Costs cost.Model
	// First is the training step that start-up compiled.
	First  planner.Step
	Traits device.Traits

	config *Config
	timed  bool
}

// newPlanning compiles the graph for one rank of a world, as far as that needs no other rank.
func newPlanning(g *gorgonia.ExprGraph, c *Config, rank, world int, traits device.Traits) (*Planning, error) {
	if world%c.Partners != 0 {
		return nil, fmt.Errorf("WithTensorParallel: %d ranks do not divide into groups of %d", world, c.Partners)
	}
	c.Plan.Scopes[program.World] = distribute.Member{Rank: rank, Size: world}
	c.Plan.Scopes[program.Replicas] = distribute.Member{Rank: rank / c.Partners, Size: world / c.Partners}
	c.Plan.Scopes[program.Partners] = distribute.Member{Rank: rank % c.Partners, Size: c.Partners}
	c.Model.Replicas, c.Plan.FuseAttention = world/c.Partners, traits.FusesAttention
	model, err := importer.Analyse(g, c.Model)
	if err != nil {
		return nil, err
	}
	p := &Planning{Traits: traits, config: c}
	p.Planner, err = planner.New(model, c.Plan)
	return p, err
}

// agree measures, agrees on the measurements with the other ranks, and plans from them.
func (p *Planning) agree(dev device.Device, r *ranks) error {
	for scope, group := range r.groups {
		var err error
		if group != nil && (group != r.world || program.Scope(scope) == program.World) {
			if p.Costs.Links[scope], err = measure.Link(dev, r.groups, program.Scope(scope), p.Bytes()); err != nil {
				return midstream(err)
			}
		}
	}
	if r.groups[program.Replicas] == r.world {
		p.Costs.Links[program.Replicas] = p.Costs.Links[program.World]
	}
	if p.NeedsCosts() {
		if err := p.measure(dev, p.Measurable()); err != nil {
			return midstream(err)
		}
	}
	profile := p.Profile(&p.Costs)
	slowest, err := agree.Largest(r.world, "measured compute", profile.End)
	if err != nil {
		return err
	}
	if profile.End > 0 {
		p.Costs.Straggle = slowest/profile.End - 1
	}
	numbers := []*float64{&profile.End, &profile.UpdatePerByte}
	for i := range profile.Ready {
		numbers = append(numbers, &profile.Ready[i])
	}
	if err := agree.Medians(r.world, "measured costs", numbers...); err != nil {
		return err
	}
	if err := p.Bucket(profile); err != nil {
		return err
	}
	p.First, err = p.Train(p.compresses(0))
	return err
}

// compresses reports whether PowerSGD's warm-up is over after so many steps.
func (p *Planning) compresses(steps int64) bool { return p.LowRank > 0 && steps >= p.config.Warmup }

func (p *Planning) measure(dev device.Device, instrs program.Program) error {
	rule := prim.Rule{Step: 1}
	if p.config.Optimizer != nil {
		rule = p.config.Optimizer.Rule()
	}
	return measure.Instructions(dev, instrs, rule, &p.Costs)
}

// facts lists a step's collectives, which all ranks must start alike.
func (*Planning) facts(step planner.Step) []string {
	var facts []string
	for _, in := range step.Program {
		if in.Op != program.Start || in.Collective.Scope == program.Partners { // replicas' batches may differ in size
			continue
		}
		fact := fmt.Sprintf("an %v of %d elements", in.Collective.Kind, in.Out[0].Count())
		if bucket := step.Carries[in.Collective]; bucket != nil {
			for _, param := range bucket.Params {
				fact += fmt.Sprintf(" %q", param.Name)
			}
		}
		facts = append(facts, fact)
	}
	return facts
}

// returnGarbage gives unused memory back to the system, which the runtime would
// do only after minutes, since a steady step never starts a collection.
func returnGarbage(weightBytes int) {
	const worthReturning = 4 << 20
	if weightBytes >= worthReturning {
		debug.FreeOSMemory()
	}
}

// Planning returns the machine's plan. The first call times its instructions.
func (m *Machine) Planning() *Planning {
	p := m.planning
	if !p.timed {
		p.timed = true
		// If the device cannot be used, estimates stand in for the measurements.
		if err := m.do(func() error { return p.measure(m.executor.Device, p.First.Program) }); err != nil {
			m.config.Logger.Debug().Err(err).Msg("the plan's times are estimates")
		}
		returnGarbage(p.Bytes())
	}
	return p
}

// Simulate plans for rank 0 of a world that is not running, joined by links of
// the given speed and latency in seconds.
func Simulate(g *gorgonia.ExprGraph, c *Config, world int, bitsPerSecond, latency float64) (*Planning, error) {
	if err := c.resolve(); err != nil {
		return nil, err
	}
	dev, err := c.openDevice(0, 1)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	dev.Enter()
	defer dev.Leave()
	p, err := newPlanning(g, c, 0, world, dev.Traits())
	if err != nil {
		return nil, err
	}
	for scope, member := range p.Scopes {
		p.Costs.Links[scope] = cost.Network(member.Size, bitsPerSecond, latency)
	}
	if err := p.measure(dev, p.Measurable()); err != nil {
		return nil, err
	}
	if err := p.Bucket(p.Profile(&p.Costs)); err != nil {
		return nil, err
	}
	if p.First, err = p.Train(p.LowRank > 0); err != nil {
		return nil, err
	}
	return p, p.measure(dev, p.First.Program)
}
