package importer

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"gorgonia.org/gorgonia"
)

// ctcLoss is connectionist temporal classification, on the host, with class 0
// as the blank. Gorgonia's own gives NaN gradients when lengths differ.
func ctcLoss(im *importer, op operation) (*ir.Node, error) {
	x, targets := op.args[0], op.args[1]
	if len(x.Shape) != 3 || op.args[2].Count() != x.Shape[1] || op.args[3].Count() != x.Shape[1] ||
		len(targets.Shape) > 1 && targets.Shape[0] != x.Shape[1] {
		return nil, fmt.Errorf("it needs log-probabilities of [time, batch, classes], not %v, and targets and lengths for each of the batch", x.Shape)
	}
	c := ctc{dtype: x.DType, frames: x.Shape[0], batch: x.Shape[1], classes: x.Shape[2],
		padded: len(targets.Shape) > 1, mean: op.Int("reduction") == int(gorgonia.ReductionMean)}
	// One call gives the gradient and then the loss, since both come from one table.
	host := &ir.HostOp{Run: c.run, Flows: []bool{true, false, false, false}}
	host.Grad = func(b *ir.Builder, both, dBoth *ir.Node, _ []bool) ([]*ir.Node, error) {
		if slices.ContainsFunc(dBoth.Cuts, func(cut ir.Cut) bool { return cut.Start < x.Count() }) {
			return nil, errors.New("the loss depends on a gradient through CTCLoss, which cannot be differentiated again")
		}
		gradient := b.Mul(b.Range(both, 0, 0, x.Count()), b.Range(dBoth, 0, x.Count(), 1))
		return []*ir.Node{b.Reshape(gradient, x.Shape...)}, nil
	}
	return im.Range(im.Op(ir.Host, []int{x.Count() + 1}, ir.Attrs{Host: host}, op.args...), 0, x.Count(), 1), nil
}

type ctc struct {
	dtype                  prim.DType
	frames, batch, classes int
	// padded targets have a row for each sample; otherwise they follow one another.
	padded, mean bool
}

func (c ctc) run(in, out [][]byte) error {
	targets, frames, lengths := prim.As[int64](in[1]), prim.As[int64](in[2]), prim.As[int64](in[3])
	clear(out[0])
	total, rest := 0.0, targets
	for sample := range c.batch {
		if width := len(targets) / c.batch; c.padded {
			rest = targets[sample*width:][:width]
		}
		if frames[sample] < 1 || frames[sample] > int64(c.frames) || lengths[sample] < 0 || lengths[sample] > int64(len(rest)) {
			return fmt.Errorf("CTCLoss: sample %d has %d frames and %d targets, but there is room for %d and %d",
				sample, frames[sample], lengths[sample], c.frames, len(rest))
		}
		labels := rest[:lengths[sample]]
		if err := (layer.Range{Limit: c.classes}).Check("CTCLoss's targets", prim.Bytes(labels)); err != nil {
			return err
		}
		weight := 1.0
		rest = rest[len(labels):]
		if c.mean {
			weight = 1 / float64(c.batch*max(1, len(labels)))
		}
		total += weight * c.align(in[0], out[0], sample, int(frames[sample]), labels, weight)
	}
	c.dtype.Set(out[0], c.frames*c.batch*c.classes, total)
	return nil
}

// align returns one sample's loss, and adds weight times its gradient.
func (c ctc) align(logProbs, gradient []byte, sample, frames int, labels []int64, weight float64) float64 {
	states := make([]int, 2*len(labels)+1) // labels, with a blank around each
	for i, label := range labels {
		states[2*i+1] = int(label)
	}
	at := func(t, s int) int { return (t*c.batch+sample)*c.classes + states[s] }
	last := len(states) - 1
	forward := arrivals(frames, states, func(t, s int) float64 { return c.dtype.Get(logProbs, at(t, s)) })
	reversed := slices.Clone(states)
	slices.Reverse(reversed)
	backward := arrivals(frames, reversed, func(t, s int) float64 { return c.dtype.Get(logProbs, at(frames-1-t, last-s)) })
	through := func(t, s int) float64 {
		return forward[t][s] + c.dtype.Get(logProbs, at(t, s)) + backward[frames-1-t][last-s]
	}

	likelihood := math.Inf(-1)
	for s := range states {
		likelihood = logAdd(likelihood, through(0, s))
	}
	for t := range frames {
		for s := range states {
			c.dtype.Set(gradient, at(t, s), c.dtype.Get(gradient, at(t, s))-weight*math.Exp(through(t, s)-likelihood))
		}
	}
	return -likelihood
}

// arrivals returns the log-probability of being in each state at each frame,
// before that frame's own emission.
func arrivals(frames int, states []int, emission func(t, s int) float64) [][]float64 {
	table := make([][]float64, frames)
	for t := range table {
		table[t] = slices.Repeat([]float64{math.Inf(-1)}, len(states))
		for s := range states {
			if t == 0 && s < 2 {
				table[t][s] = 0
			}
			for from := max(0, s-2); t > 0 && from <= s; from++ {
				if from > s-2 || states[from] != states[s] { // a blank is skipped only between different labels
					table[t][s] = logAdd(table[t][s], table[t-1][from]+emission(t-1, from))
				}
			}
		}
	}
	return table
}

func logAdd(a, b float64) float64 {
	if math.IsInf(min(a, b), -1) {
		return max(a, b)
	}
	return max(a, b) + math.Log1p(math.Exp(-math.Abs(a-b)))
}
