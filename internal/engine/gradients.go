package engine

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// gradients makes each parameter's Grad a view into the buckets, or into a copy
// of them if the device has memory of its own, and decides whether a run adds
// to what is there. A machine that holds the weights itself shows no gradients.
type gradients struct {
	executor *exec.Executor
	layout   *distribute.Layout
	logger   zerolog.Logger
	params   []*gradient
	host     []byte
	mirrored bool
	verdict  []byte
	lease    *lease
	loss     int64
	// private gradients are used up by the optimizer in the plan, and never wait for a solver.
	private bool
	// inherited says whether the coming run adds to private gradients that another machine computed.
	inherited bool

	digester digester
	// sums counts the RunAlls that the gradients are the sum of.
	sums int
	// started is set by the first run, and leftovers once a program has left gradients unzeroed.
	started, leftovers, warned bool
}

// gradient is one parameter's. A table that is updated lazily has no memory or view.
type gradient struct {
	*importer.Leaf
	memory  []byte
	view    gorgonia.Value
	account *account
	// at is the weight as this machine's latest run found it.
	at mark
}

func newGradients(executor *exec.Executor, p *Planning) (*gradients, error) {
	layout := p.Layout
	g := &gradients{
		executor: executor, layout: layout, logger: p.config.Logger, verdict: make([]byte, layout.Verdict.Bytes()),
		loss: p.Model.Losses[0].ID(), private: p.config.Optimizer != nil,
	}
	block, err := executor.Block(layout.Gradients)
	if err != nil || layout.Resident {
		return g, err
	}
	g.host, g.mirrored = block.Host, !executor.Device.Traits().HostMemory
	if g.mirrored {
		g.host = make([]byte, block.Size)
	}
	for i, leaf := range p.Model.Params {
		if !layout.Params[i].HasGradient() {
			g.params = append(g.params, &gradient{Leaf: leaf, account: accountOf(leaf.Node)})
			continue
		}
		memory := g.host[layout.Params[i].Offset*layout.DType.Size():][:leaf.Spec.Bytes()]
		param := &gradient{Leaf: leaf, memory: memory, view: values.Like(leaf.Value()).Over(memory), account: accountOf(leaf.Node)}
		g.params = append(g.params, param)
		// A machine for another loss adds to what is waiting; one for the same loss starts over.
		if g.private || param.account.loss == g.loss {
			param.account.memory = nil
		}
	}
	g.takeOver()
	return g, g.show(p.Model)
}

// show binds the views to a graph's parameters, and to the nodes that
// gorgonia.Grad returned, from which programs also take gradients.
func (g *gradients) show(model *importer.Model) error {
	for i, param := range g.params {
		deriv := model.GradientNode(model.Config.Params[i])
		if deriv == nil || param.view == nil {
			continue
		}
		if err := gorgonia.UnsafeLet(deriv, values.SpecOf(deriv).Over(param.memory)); err != nil {
			return err
		}
	}
	return g.publish(model.Config.Params)
}

// publish binds the views, again if another machine has since bound its own.
func (g *gradients) publish(nodes gorgonia.Nodes) error {
	for i, param := range g.params {
		if err := param.Spec.Check(param.Value()); err != nil {
			return fmt.Errorf("the parameter %q %w", param.Name, err)
		}
		if param.view == nil {
			continue
		}
		if current, _ := nodes[i].Grad(); current != param.view {
			gorgonia.WithGrad(param.view)(nodes[i])
		}
	}
	return nil
}

// lend hands the device the gradients as the program left them, and reports
// whether the coming run must add to them. inWindow means that it follows Accumulate.
func (g *gradients) lend(inWindow bool) (bool, error) {
	if g.private {
		return g.lendPrivate(inWindow)
	}
	waiting := !g.areZero()
	if !inWindow {
		g.leftovers = g.leftovers || waiting
		if g.weightsChanged() {
			g.startAfresh(waiting)
			waiting = false
		}
	}
	waiting = g.takeOver() || waiting
	for _, param := range g.params {
		*param.account = account{param.memory, param.at, g.loss, g.lease}
	}
	if !waiting {
		g.sums = 0
	} else if g.mirrored {
		return true, g.executor.Write(g.layout.Gradients, 0, g.host)
	}
	return waiting, nil
}

func (g *gradients) lendPrivate(inWindow bool) (bool, error) {
	g.inherited = false
	for _, param := range g.params {
		if other := param.account; param.memory == nil && other.memory != nil {
			if !isZero(other.memory, g.layout.DType) && !g.digester.markOf(param.Value(), other.at.hasWhole).differs(other.at) {
				return false, fmt.Errorf("another machine's gradient of %q is waiting, and a lazy optimizer cannot take that over; "+
					"add the two losses together in one machine", param.Name)
			}
			other.memory = nil
		}
	}
	waiting := func(param *gradient) bool { return param.account.isElsewhere(param.memory) }
	if !slices.ContainsFunc(g.params, waiting) {
		return inWindow, nil
	}
	if !inWindow {
		clear(g.host)
	}
	g.inherited = g.takeOver()
	return g.inherited || inWindow, nil
}

// weightsChanged reports whether any weight is not as the latest run found it.
//
// A solver's step shows in a sample of the weights. A change to a few rows may
// not, so all is read at the first run, and in a program that leaves gradients unzeroed.
func (g *gradients) weightsChanged() (changed bool) {
	for _, param := range g.params {
		now := g.digester.markOf(param.Value(), g.leftovers || !g.started)
		changed = changed || param.at != mark{} && now.differs(param.at)
		param.at = now
	}
	g.started = true
	return changed
}

// startAfresh follows an update, which makes stale whatever it left unzeroed.
func (g *gradients) startAfresh(waiting bool) {
	if g.sums > 1 && !g.warned {
		g.warned = true
		g.logger.Warn().Msgf("the weights were updated with the sum of the gradients of %d RunAlls; "+
			"use Evaluate to predict between steps, or Accumulate if the sum is meant", g.sums)
	}
	g.sums = 0
	if waiting {
		clear(g.host)
	}
}

// takeOver moves here what other machines have computed at the present weights,
// and reports whether there was any.
func (g *gradients) takeOver() (took bool) {
	for _, param := range g.params {
		other := param.account
		if param.memory == nil || !other.isElsewhere(param.memory) {
			continue
		}
		now := g.digester.markOf(param.Value(), other.at.hasWhole)
		if !now.differs(other.at) && !isZero(other.memory, g.layout.DType) {
			addTo(param.memory, other.memory, g.layout.DType)
			param.at, took = now, true
		}
		clear(other.memory)
		other.memory = param.memory
		if g.private {
			other.memory = nil
		}
	}
	return took
}

// hold keeps a dropped machine from being freed while a solver may be at work on its gradients.
func (g *gradients) hold(l *lease) {
	g.lease = l
	for _, param := range g.params {
		param.account.lease = l
	}
}

func (g *gradients) areZero() bool { return isZero(g.host, g.layout.DType) }

var zeros [4096]byte

// isZero counts negative zeros as zeros.
func isZero(memory []byte, dtype prim.DType) bool {
	for block := range slices.Chunk(memory, len(zeros)) {
		if bytes.Equal(block, zeros[:len(block)]) { // the usual case, on vector instructions
			continue
		}
		for i := range len(block) / dtype.Size() {
			if dtype.Get(block, i) != 0 {
				return false
			}
		}
	}
	return true
}

func addTo(dst, src []byte, dtype prim.DType) {
	if dtype == prim.Float32 {
		add(prim.As[float32](dst), prim.As[float32](src))
	} else {
		add(prim.As[float64](dst), prim.As[float64](src))
	}
}

func add[T float32 | float64](dst, src []T) {
	for i, x := range src {
		dst[i] += x
	}
}

// beforeRun asks for what the host needs back, so that a run waits for the device only once.
func (g *gradients) beforeRun(doing Activity) error {
	if g.mirrored {
		if err := g.executor.ReadAfterRun(g.host, g.layout.Gradients, 0); err != nil {
			return err
		}
	}
	if doing != Synchronising {
		return nil
	}
	g.sums++
	return g.executor.ReadAfterRun(g.verdict, g.layout.Verdict, 0)
}

// readVerdict returns the factor that a step gave the gradients, which is NaN
// if they were not finite, and their norm.
func (g *gradients) readVerdict() (scale, norm float64) {
	return g.layout.DType.Get(g.verdict, distribute.VerdictScale), g.layout.DType.Get(g.verdict, distribute.VerdictNorm)
}

func (g *gradients) clear() error {
	g.sums = 0
	clear(g.host)
	return g.executor.Clear(g.layout.Gradients)
}
