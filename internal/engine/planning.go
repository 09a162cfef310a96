package engine

import (
	"cmp"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/split"
)

// Planning drives the compiler: it supplies the model's graphs and the measured costs.
type Planning struct {
	*compile.Compiler
	Model *importer.Model
	Costs cost.Model
	// First is the training step that start-up compiled.
	First  *compile.Program
	Traits device.Traits

	config *Config
	// hosts has the host of each rank.
	hosts  []int
	layers []split.Subgraph
	// observer times the first runs of First.
	observer *observer
	timed    bool
}

// newPlanning compiles the graph for one rank, as far as that needs no other.
func newPlanning(g *gorgonia.ExprGraph, c *Config, rank int, hosts []int, traits device.Traits) (*Planning, error) {
	if err := c.place(rank, hosts); err != nil {
		return nil, err
	}
	c.Model.Replicas = c.Plan.Scopes[program.Replicas].Size
	model, err := importer.Analyse(g, c.Model)
	if err != nil {
		return nil, err
	}
	p := &Planning{Model: model, Traits: traits, config: c, hosts: hosts}
	p.layers, err = split.Layers(model.Losses, model.Config.Params, model.Config.Ignored)
	if err != nil {
		return nil, err
	}
	described, err := p.describeModel()
	if err != nil {
		return nil, err
	}
	settings := c.Plan
	settings.DType, settings.HostMemory, settings.FuseAttention = model.DType, traits.HostMemory, traits.FusesAttention
	settings.Dump, err = dumper(rank, c.Logger)
	if err != nil {
		return nil, err
	}
	graph, err := model.Import(false)
	if err != nil {
		return nil, err
	}
	p.Compiler, err = compile.New(graph, described, settings)
	return p, err
}

// describeModel tells the compiler, without Gorgonia's nodes, what it must know of them.
func (p *Planning) describeModel() (compile.Model, error) {
	var described compile.Model
	indexOf := make(map[*gorgonia.Node]int, len(p.Model.Params))
	for i, leaf := range p.Model.Params {
		indexOf[leaf.Node] = i
		described.Params = append(described.Params, &distribute.Param{Name: leaf.Name, Port: leaf.Port, Ignored: leaf.Ignored})
	}
	if optimizer := p.config.Optimizer; optimizer != nil {
		described.Lazy = optimizer.IsLazy()
		for i, group := range p.config.ParamGroups {
			described.Params[i].Group = group
		}
	}
	described.Layers = make([][]int, len(p.layers))
	for i, layer := range p.layers {
		for _, param := range layer.Params {
			described.Layers[i] = append(described.Layers[i], indexOf[param])
		}
	}
	for _, leaf := range p.Model.Statistics {
		described.Statistics = append(described.Statistics, leaf.Port.Buffer)
	}
	named := map[*gorgonia.Node]bool{}
	for axis, nodes := range []gorgonia.Nodes{p.config.Rows, p.config.Columns} {
		for _, n := range nodes {
			i, isParam := indexOf[n]
			switch {
			case n == nil:
				return described, errors.New("a tensor-parallel weight is nil")
			case !isParam:
				return described, fmt.Errorf("the tensor-parallel weight %q is not among the parameters", n.Name())
			case named[n]:
				return described, fmt.Errorf("the tensor-parallel weight %q is named twice", n.Name())
			case n.Dims() != 2 || n.Shape()[axis]%p.config.Partners != 0:
				return described, fmt.Errorf("the tensor-parallel weight %q has the shape %v; it must be a matrix whose %s divide among %d ranks",
					n.Name(), n.Shape(), [...]string{"rows", "columns"}[axis], p.config.Partners)
			}
			named[n], described.Params[i].Divided, described.Params[i].Axis = true, p.config.Partners > 1, axis
		}
	}
	return described, nil
}

// plan has the compiler choose the cuts, once Costs has the links.
func (p *Planning) plan(meter compile.Meter, compressed bool) (err error) {
	p.First, err = p.Plan(meter, &p.Costs, compressed)
	if err == nil {
		p.observer = newObserver(p.First)
	}
	return err
}

// forGraph returns the planning of another graph of the same model, whose Base is
// this one's. It has the same layout and starts the same collectives, so the ranks
// need not all run the same graph in a step. Its First is compiled as for step 0.
func (p *Planning) forGraph(model *importer.Model) (*Planning, error) {
	other := *p
	other.Model = model
	var err error
	other.First, err = other.Train(p.compresses(0))
	if err != nil {
		return nil, err
	}
	if p.Scopes[program.World].Size > 1 {
		if err := compile.SameCollectives(p.First, other.First); err != nil {
			return nil, fmt.Errorf("the graphs of one machine must start the same collectives, but %w", err)
		}
	}
	return &other, nil
}

// Train compiles a training step for the ops' present modes.
func (p *Planning) Train(compressed bool) (*compile.Program, error) {
	graph, err := p.Model.Import(false)
	if err != nil {
		return nil, err
	}
	return p.Compiler.Train(graph, compressed)
}

// Evaluate compiles a forward pass.
func (p *Planning) Evaluate() (*compile.Program, error) {
	graph, err := p.Model.Import(true)
	if err != nil {
		return nil, err
	}
	return p.Compiler.Evaluate(graph)
}

// Subgraphs returns the cuts that run, in the user's graph.
func (p *Planning) Subgraphs() []split.Subgraph {
	subgraphs := make([]split.Subgraph, len(p.Compiler.Subgraphs))
	for i, cut := range p.Compiler.Subgraphs {
		var layers []split.Subgraph
		for _, layer := range cut.Layers {
			layers = append(layers, p.layers[layer])
		}
		// Prefix groups may part a layer's parameters, and those that no loss reaches are in no layer.
		subgraphs[i].Nodes = split.Join(layers...).Nodes
		for _, g := range cut.Gradients {
			leaf := p.Model.Params[g]
			subgraphs[i].Params, subgraphs[i].Bytes = append(subgraphs[i].Params, leaf.Node), subgraphs[i].Bytes+int64(leaf.Spec.Bytes())
		}
	}
	return subgraphs
}

// compresses reports whether PowerSGD's warm-up is over after so many steps.
func (p *Planning) compresses(steps int64) bool { return p.LowRank > 0 && steps >= p.config.Warmup }

// facts lists a step's collectives, which all ranks must start alike.
func (*Planning) facts(step *compile.Program) []string { return step.Collectives() }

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
		if err := m.do(func() error { return p.timer(m.executor.Device).Time(p.First.Program, &p.Costs) }); err != nil {
			m.config.Logger.Debug().Err(err).Msg("the plan's times are estimates")
		}
		returnGarbage(p.Bytes())
	}
	return p
}

// Cluster is a job that is not running. Times are in seconds.
type Cluster struct {
	World, RanksPerHost    int
	BitsPerSecond, Latency float64
}

// Simulate plans for rank 0 of a cluster.
func Simulate(g *gorgonia.ExprGraph, c *Config, cluster Cluster) (*Planning, error) {
	if err := c.resolve(); err != nil {
		return nil, err
	}
	perHost := min(cmp.Or(cluster.RanksPerHost, 1), cluster.World)
	dev, err := c.openDevice(0, 1)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	dev.Enter()
	defer dev.Leave()
	hosts := make([]int, cluster.World)
	for rank := range hosts {
		hosts[rank] = rank / perHost
	}
	p, err := newPlanning(g, c, 0, hosts, dev.Traits())
	if err != nil {
		return nil, err
	}
	for scope := range program.ScopeCount {
		members := p.hostsOf(scope, 0)
		// The groups of a scope send at the same time, and those on one host share its port.
		groups := perHost / len(slices.DeleteFunc(slices.Clone(members), func(host int) bool { return host != 0 }))
		p.Costs.Links[scope] = cost.Network(members, cluster.BitsPerSecond/float64(groups), cluster.Latency)
	}
	if err := p.plan(p.timer(dev), p.LowRank > 0); err != nil {
		return nil, err
	}
	return p, p.timer(dev).Time(p.First.Program, &p.Costs)
}
