// Package planner takes a model through the whole compiler. It is a pure
// function of the model, the settings and the costs, and does no I/O.
package planner

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/split"
	"gorgonia.org/gorgonia"
)

// Settings are the choices that shape a plan.
type Settings struct {
	distribute.Config
	Schedule      schedule.Options
	FuseAttention bool
	// Caps cut the graph; they decide the buckets too if ByCap is set.
	Caps  split.Options
	ByCap bool
	// Prefixes, if any, name the parameters of each bucket.
	Prefixes [][]string
	// Columns and Rows are the tensor-parallel weights.
	Columns, Rows gorgonia.Nodes
}

// Planner makes the programs of one machine.
type Planner struct {
	Settings
	Model     *importer.Model
	Subgraphs []split.Subgraph
	// Params match Model.Params.
	Params  []*distribute.Param
	Divided map[*ir.Port]passes.Division
	// Base is a training step for one rank alone, in the ops' first modes.
	Base program.Program
	// Layout is nil until Bucket has been called.
	Layout *distribute.Layout

	baseModes string
}

// New splits the graph and compiles it for one rank.
func New(model *importer.Model, settings Settings) (*Planner, error) {
	settings.DType, settings.Caps.Ignored = model.DType, model.Config.Ignored
	if settings.Wire.IsFloat() {
		settings.Wire = model.DType
	}
	p := &Planner{Settings: settings, Model: model, baseModes: string(model.AppendModes(nil))}
	var err error
	if p.Subgraphs, err = split.Graph(model.Losses, model.Config.Params, settings.Caps); err != nil {
		return nil, err
	}
	if err := p.addParams(); err != nil {
		return nil, err
	}
	p.Base, err = p.lowered(false)
	return p, err
}

func (p *Planner) addParams() error {
	byNode := map[*gorgonia.Node]*distribute.Param{}
	for _, leaf := range p.Model.Params {
		byNode[leaf.Node] = &distribute.Param{Name: leaf.Name, Port: leaf.Port, Ignored: leaf.Ignored}
		p.Params = append(p.Params, byNode[leaf.Node])
	}
	p.Divided = map[*ir.Port]passes.Division{}
	partners := p.Scopes[program.Partners].Size
	for axis, nodes := range []gorgonia.Nodes{p.Rows, p.Columns} {
		for _, n := range nodes {
			param := byNode[n]
			switch {
			case n == nil:
				return fmt.Errorf("a tensor-parallel weight is nil")
			case param == nil:
				return fmt.Errorf("the tensor-parallel weight %q is not among the parameters", n.Name())
			case param.Divided:
				return fmt.Errorf("the tensor-parallel weight %q is named twice", n.Name())
			case n.Dims() != 2 || n.Shape()[axis]%partners != 0:
				return fmt.Errorf("the tensor-parallel weight %q has the shape %v; it must be a matrix whose %s divide among %d ranks",
					n.Name(), n.Shape(), [...]string{"rows", "columns"}[axis], partners)
			case partners == 1:
				continue
			}
			whole := param.Port
			part := ir.NewPort(param.Name, p.DType, ir.Resized(whole.Shape, axis, whole.Shape[axis]/partners)...)
			part.Gradient = &program.Buffer{Name: whole.Gradient.Name, DType: p.DType, Len: part.Buffer.Len, Class: program.State}
			param.Port, param.Divided, p.Divided[whole] = part, true, passes.Division{Part: part, Axis: axis}
		}
	}
	return nil
}

func (p *Planner) lowered(evaluate bool) (program.Program, error) {
	g, err := p.Model.Import(evaluate)
	if err != nil {
		return nil, err
	}
	partner := p.Scopes[program.Partners]
	g, err = passes.Run(g, passes.Options{
		FuseAttention: p.FuseAttention, Divided: p.Divided, Partner: partner.Rank, Partners: partner.Size, Pipeline: !p.Serial,
	})
	if err != nil {
		return nil, err
	}
	return lower.Lower(g)
}

// Step is a finished program.
type Step struct {
	schedule.Schedule
	Carries map[*program.Collective]*distribute.Bucket
}

// Train compiles a training step for the ops' present modes. compressed is for
// the steps after PowerSGD's warm-up.
func (p *Planner) Train(compressed bool) (Step, error) {
	base := p.Base
	if string(p.Model.AppendModes(nil)) != p.baseModes {
		var err error
		if base, err = p.lowered(false); err != nil {
			return Step{}, err
		}
	}
	var statistics []*program.Buffer
	written := distribute.LastWrites(base)
	for _, leaf := range p.Model.Statistics {
		if _, training := written[leaf.Port.Buffer]; training {
			statistics = append(statistics, leaf.Port.Buffer)
		}
	}
	step, err := p.Layout.Train(base, statistics, compressed)
	if err != nil {
		return Step{}, err
	}
	return p.scheduled(step)
}

// Evaluate compiles a forward pass.
func (p *Planner) Evaluate() (Step, error) {
	base, err := p.lowered(true)
	if err != nil {
		return Step{}, err
	}
	return p.scheduled(p.Layout.Evaluate(base))
}

func (p *Planner) scheduled(step distribute.Step) (Step, error) {
	opts := p.Schedule
	opts.Off = p.Serial
	scheduled, err := schedule.Run(step.Program, opts)
	return Step{scheduled, step.Carries}, err
}
