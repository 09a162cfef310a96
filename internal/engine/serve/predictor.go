package serve

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
)

// Predictor computes outputs from inputs.
type Predictor struct {
	pool            *pool
	program         *compiled
	inputs, outputs []array
	turns           *turns
}

// turns makes runs wait for each other, for a graph with ops that run their own
// Do, and tells those ops the mode. It is nil for any other graph.
type turns struct {
	sync.Mutex
	models []*importer.Model
}

func turnsOf(models ...*importer.Model) *turns {
	for _, model := range models {
		if !model.IsReentrant() {
			return &turns{models: models}
		}
	}
	return nil
}

func (t *turns) setTraining(training bool) (err error) {
	for _, model := range t.models {
		err = errors.Join(err, model.SetTraining(training))
	}
	return err
}

func (t *turns) take(run func() error) error {
	if t == nil {
		return run()
	}
	t.Lock()
	defer t.Unlock()
	if err := t.setTraining(false); err != nil {
		return err
	}
	return errors.Join(run(), t.setTraining(true)) // a machine may train the same graph
}

// NewPredictor compiles the graph, and copies the weights from source or, if that
// is nil, from their nodes.
func NewPredictor(inputs, outputs gorgonia.Nodes, source state.Source, config Config) (*Predictor, error) {
	model, err := importer.AnalyseForward(inputs, outputs, nil)
	if err != nil {
		return nil, err
	}
	g, err := model.ImportForward(nil, nil)
	if err != nil {
		return nil, err
	}
	p := &Predictor{turns: turnsOf(model)}
	for _, leaf := range model.Inputs {
		p.inputs = append(p.inputs, arrayOf(leaf))
	}
	for _, result := range model.Results {
		spec := result.Spec
		spec.Scalar = false
		p.outputs = append(p.outputs, array{port: result.Port, spec: spec})
	}
	d := newDraft()
	d.add(model, g, true)
	if p.pool, err = newPool(config); err != nil {
		return nil, err
	}
	p.pool.warn(model)
	if p.program, err = p.pool.compile(model, g); err != nil {
		return nil, err
	}
	if p.pool.latest, err = d.next(source, d.missing); err != nil {
		return nil, err
	}
	runtime.AddCleanup(p, func(dropped *pool) { _ = dropped.close() }, p.pool)
	return p, nil
}

func (p *pool) warn(model *importer.Model) {
	for _, warning := range model.Warnings() {
		p.Logger.Warn().Msg(warning)
	}
}

func (p *pool) compile(model *importer.Model, g *ir.Graph) (*compiled, error) {
	program, err := p.Compile(g, p.traits)
	return &compiled{program, model.Slots()}, err
}

// Run takes a value for each input, and returns a new tensor for each output.
func (p *Predictor) Run(inputs []tensor.Tensor) ([]*tensor.Dense, error) {
	defer runtime.KeepAlive(p)
	weights, err := p.pool.weights()
	if err != nil {
		return nil, err
	}
	if len(inputs) != len(p.inputs) {
		return nil, fmt.Errorf("it takes %d inputs, and was given %d", len(p.inputs), len(inputs))
	}
	var bound, filled []binding
	for i, in := range p.inputs {
		if err := in.spec.Check(inputs[i]); err != nil {
			return nil, fmt.Errorf("the input %q %w", in.name, err)
		}
		memory := values.Flat(inputs[i])
		if err := in.checkIndices(memory); err != nil {
			return nil, err
		}
		bound = append(bound, binding{in.port.Buffer, memory})
	}
	results := make([]*tensor.Dense, len(p.outputs))
	for i, out := range p.outputs {
		value, memory := out.spec.New()
		results[i], filled = value.(*tensor.Dense), append(filled, binding{out.port.Buffer, memory})
	}
	err = p.turns.take(func() error {
		return p.pool.with(weights, func(w *worker, seed uint64) error { return w.run(p.program, bound, filled, 0, seed) })
	})
	if err != nil {
		return nil, err
	}
	return results, nil
}

// Load replaces the weights for later runs. If it fails, nothing changes.
func (p *Predictor) Load(source state.Source) error {
	defer runtime.KeepAlive(p)
	if source == nil {
		return errNoSource
	}
	return p.pool.replace(func(s *snapshot) (*snapshot, error) { return s.next(source, nil) })
}

var errNoSource = errors.New("the weights to load are nil; pass a machine's Weights, or checkpoint.Weights")

// Close frees the weights and the devices.
func (p *Predictor) Close() error { return p.pool.close() }
