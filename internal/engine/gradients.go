package engine

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/exec"
	"gorgonia.org/gorgonia"
)

// gradients makes each parameter's Grad a view into the buckets, or into a copy
// of them if the device has memory of its own. A machine that holds the weights
// itself shows no gradients.
type gradients struct {
	executor *exec.Executor
	layout   *distribute.Layout
	params   []*importer.Leaf
	views    []gorgonia.Value
	host     []byte
	mirrored bool
	verdict  []byte
}

func newGradients(executor *exec.Executor, p *Planning) (*gradients, error) {
	g := &gradients{executor: executor, layout: p.Layout, verdict: make([]byte, p.Layout.Verdict.Bytes())}
	block, err := executor.Block(p.Layout.Gradients)
	if err != nil || p.Resident {
		return g, err
	}
	g.params, g.views = p.Model.Params, make([]gorgonia.Value, len(p.Params))
	if g.host, g.mirrored = block.Host, !executor.Device.Traits().HostMemory; g.mirrored {
		g.host = make([]byte, block.Size)
	}
	if err := g.publish(); err != nil {
		return nil, err
	}
	// Programs also take gradients from the nodes that gorgonia.Grad returned.
	for i, param := range g.params {
		if deriv := p.Model.GradientNode(param.Node); deriv != nil {
			if err := gorgonia.UnsafeLet(deriv, values.SpecOf(deriv).Over(g.memory(i))); err != nil {
				return nil, err
			}
		}
	}
	return g, nil
}

func (g *gradients) memory(i int) []byte {
	return g.host[g.layout.Params[i].Offset*g.layout.DType.Size():]
}

// publish binds the views, again if another machine has since bound its own.
func (g *gradients) publish() error {
	for i, param := range g.params {
		value := param.Value()
		if g.views[i] != nil {
			if current, _ := param.Node.Grad(); current == g.views[i] {
				continue
			}
		}
		if err := param.Spec.Check(value); err != nil {
			return fmt.Errorf("the parameter %q %w", param.Name, err)
		}
		g.views[i] = values.Like(value).Over(g.memory(i))
		gorgonia.WithGrad(g.views[i])(param.Node)
	}
	return nil
}

// lend hands the device the gradients as the user's solver left them, and
// reports whether there may be anything to add to.
func (g *gradients) lend() (bool, error) {
	if err := g.publish(); err != nil || !g.mirrored {
		return true, err
	}
	if g.areZero() {
		return false, nil
	}
	return true, g.executor.Write(g.layout.Gradients, 0, g.host)
}

func (g *gradients) areZero() bool {
	signs := int64(-1 << 63)
	if g.layout.DType == prim.Float32 {
		signs |= 1 << 31
	}
	return !slices.ContainsFunc(prim.As[int64](g.host), func(word int64) bool { return word&^signs != 0 })
}

func (g *gradients) collect() error {
	if !g.mirrored {
		return nil
	}
	return g.executor.Read(g.host, g.layout.Gradients, 0)
}

// readVerdict returns the factor that a step gave the gradients, which is NaN
// if they were not finite, and their norm.
func (g *gradients) readVerdict() (scale, norm float64, err error) {
	err = g.executor.Read(g.verdict, g.layout.Verdict, 0)
	return g.layout.DType.Get(g.verdict, distribute.VerdictScale), g.layout.DType.Get(g.verdict, distribute.VerdictNorm), err
}

func (g *gradients) clear() error {
	clear(g.host)
	return g.executor.Clear(g.layout.Gradients)
}
