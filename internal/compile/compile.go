// Package compile takes a model's IR through the whole compiler:
//
//	passes      simplify, divide tensor-parallel weights, differentiate
//	lower       fuse, make the instructions of one rank, and repeat some to save memory
//	bucketing   choose the cuts, from costs that the ranks have agreed on
//	distribute  lay out the buckets; add collectives, checks and the update
//	schedule    start collectives early, and wait for them late
//
// It knows nothing of Gorgonia, of devices or of other processes. What it needs
// of the last two it asks of a Meter, so a real job and a simulated one take the same path.
package compile

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/compile/bucketing"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
)

// Settings are the choices that shape a plan.
type Settings struct {
	distribute.Config
	// Policy chooses the cuts. If it is nil, measured costs do, wherever there is anything to overlap.
	Policy        bucketing.Policy
	Schedule      schedule.Options
	FuseAttention bool
	// ActivationLimit, if not zero, is the bytes of temporary values that recomputation keeps a training step within.
	ActivationLimit int
	// Dump, if not nil, is shown the IR after each pass, and the program after each later stage.
	Dump func(title string, text fmt.Stringer)
}

// Model is what the compiler is told of a model, besides its graphs.
type Model struct {
	// Params have their whole ports. New gives each divided one its part instead.
	Params []*distribute.Param
	// Layers are the finest cuts of the forward graph, in order. Each lists, by
	// index, the parameters that it is the first to use.
	Layers [][]int
	// Statistics are buffers that the ranks average after a step that writes them.
	Statistics []*program.Buffer
	// Lazy means that the optimizer updates only those rows of a table that were looked up.
	Lazy bool
}

// Compiler makes all programs of one machine. They may come from several graphs
// over the same ports, and they share one layout.
type Compiler struct {
	Settings
	Params []*distribute.Param
	// Divided maps the whole port of each tensor-parallel weight to this rank's part.
	Divided map[*ir.Port]passes.Division
	// Subgraphs are the cuts, in forward order. Plan sets them, and Layout.
	Subgraphs []bucketing.Subgraph
	Layout    *distribute.Layout

	model Model
	// base is the first graph's training step for one rank alone.
	base program.Program
}

// New compiles a training graph as far as that needs no other rank.
func New(g *ir.Graph, model Model, settings Settings) (*Compiler, error) {
	if settings.Wire.IsFloat() {
		settings.Wire = settings.DType
	}
	c := &Compiler{Settings: settings, Params: model.Params, Divided: map[*ir.Port]passes.Division{}, model: model}
	for _, p := range c.Params {
		if p.Divided {
			c.divide(p)
		}
	}
	var err error
	c.base, err = c.alone(g)
	return c, err
}

func (c *Compiler) divide(p *distribute.Param) {
	whole, partners := p.Port, c.Scopes[program.Partners].Size
	p.Port = ir.NewPort(p.Name, c.DType, ir.Resized(whole.Shape, p.Axis, whole.Shape[p.Axis]/partners)...)
	p.Port.Gradient = &program.Buffer{Name: whole.Gradient.Name, DType: c.DType, Len: p.Len(), Class: program.State}
	c.Divided[whole] = passes.Division{Part: p.Port, Axis: p.Axis}
}

// Bytes returns the size of the parameters as this rank computes with them.
func (c *Compiler) Bytes() (bytes int) {
	for _, p := range c.Params {
		bytes += p.Port.Buffer.Bytes()
	}
	return bytes
}

// lowered takes a graph through the passes, and makes its instructions.
func (c *Compiler) lowered(g *ir.Graph) (program.Program, error) {
	partner := c.Scopes[program.Partners]
	opts := passes.Options{
		FuseAttention: c.FuseAttention, LazyRows: c.model.Lazy,
		Divided: c.Divided, Partner: partner.Rank, Partners: partner.Size, Pipeline: !c.Serial,
	}
	if c.Dump != nil {
		c.Dump("imported graph", g)
		opts.Dump = func(pass string, g *ir.Graph) { c.Dump("after the pass "+pass, g) }
	}
	g, err := passes.Run(g, opts)
	if err != nil {
		return nil, err
	}
	instrs, err := lower.Lower(g)
	if err == nil && c.Dump != nil {
		c.Dump("after lowering", instrs)
	}
	return instrs, err
}

// alone returns the training step of one rank alone.
func (c *Compiler) alone(g *ir.Graph) (program.Program, error) {
	lowered, err := c.lowered(g)
	if err != nil {
		return nil, err
	}
	instrs, err := lower.Recompute(lowered, c.ActivationLimit)
	if err == nil && c.Dump != nil && len(instrs) != len(lowered) {
		c.Dump("after recomputation", instrs)
	}
	return instrs, err
}

// Train compiles a training step of any graph over the model's ports, once Plan has
// fixed the layout. compressed is for the steps after PowerSGD's warm-up.
func (c *Compiler) Train(g *ir.Graph, compressed bool) (*Program, error) {
	base, err := c.alone(g)
	if err != nil {
		return nil, err
	}
	return c.train(base, compressed)
}

func (c *Compiler) train(base program.Program, compressed bool) (*Program, error) {
	opts := distribute.Options{Statistics: c.model.Statistics, Compressed: compressed}
	if c.Dump != nil {
		opts.Dump = func(rewrite string, p program.Program) { c.Dump("after the rewrite "+rewrite, p) }
	}
	distributed, err := c.Layout.Train(base, opts)
	if err != nil {
		return nil, err
	}
	return c.scheduled(distributed)
}

// Evaluate compiles a forward graph that reads the weights from where the layout keeps them.
func (c *Compiler) Evaluate(g *ir.Graph) (*Program, error) {
	base, err := c.lowered(g)
	if err != nil {
		return nil, err
	}
	return c.scheduled(c.Layout.Evaluate(base))
}

// Forward compiles a forward graph for one process, with no layout: every port stays the caller's.
func Forward(g *ir.Graph, settings Settings) (program.Program, error) {
	return (&Compiler{Settings: settings}).lowered(g)
}

func (c *Compiler) scheduled(distributed distribute.Result) (*Program, error) {
	opts := c.Schedule
	opts.Off = c.Serial
	scheduled, err := schedule.Run(distributed.Program, opts)
	if err != nil {
		return nil, err
	}
	p := &Program{Schedule: scheduled, Carries: distributed.Carries}
	p.findStages(distributed.Subgraphs)
	if c.Dump != nil {
		c.Dump("final program", p)
	}
	return p, nil
}
