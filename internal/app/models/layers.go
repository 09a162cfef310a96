package models

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
)

// layers builds the models that are written with package nn.
type layers struct {
	*builder
	count float64 // of the parameters so far
}

// sized refuses a model that is too large before nn allocates its next parameter.
func (l *layers) sized(shape ...int) []int {
	l.count += elements(shape)
	if l.count > maxElements {
		panic(fmt.Sprintf("its parameters are past the limit of %d", int64(maxElements)))
	}
	return shape
}

func (l *layers) normal(name string, deviation float64, shape ...int) *G.Node {
	if l.Pretrained {
		return l.params.Zeros(name, l.sized(shape...)...)
	}
	return l.params.Normal(name, deviation, l.sized(shape...)...)
}

// uniform starts a parameter as PyTorch does in a layer with so many inputs.
func (l *layers) uniform(name string, fanIn int, shape ...int) *G.Node {
	if l.Pretrained {
		return l.params.Zeros(name, l.sized(shape...)...)
	}
	return l.params.Uniform(name, 1/math.Sqrt(float64(fanIn)), l.sized(shape...)...)
}

func lastSide(x *G.Node) int { return x.Shape()[x.Dims()-1] }

func (l *layers) linear(name string, x *G.Node, out int, biased bool) *G.Node {
	in := lastSide(x)
	weight, bias := l.uniform(name+".weight", in, out, in), (*G.Node)(nil)
	if biased {
		bias = l.uniform(name+".bias", in, out)
	}
	return must(nn.Linear(x, weight, bias))
}

func (l *layers) integers(name string, values *[]int, shape ...int) *G.Node {
	return l.leaf(name, tensor.Int, shape, func() tensor.ConsOpt {
		*values = make([]int, tensor.Shape(shape).TotalSize())
		return tensor.WithBacking(*values)
	})
}

// conclude ends the graph with the loss: the mean cross-entropy over all rows,
// times a weight. A row whose target is nn.Ignored counts as 0.
func (l *layers) conclude(logits *G.Node) {
	if l.Classes == 1 {
		l.regress(logits)
		return
	}
	rows := logits.Shape()[:logits.Dims()-1]
	sum := must(nn.CrossEntropy(logits, l.integers("targets", &l.classes, rows...), nn.CrossEntropyOptions{Reduction: nn.Sum}))
	weight := l.floats("weight", func(values []float32) { l.weights = values }, 1)
	l.Logits, l.Loss = logits, must(nn.Reshape(must(nn.Mul(sum, must(nn.Scale(weight, l.share(rows.TotalSize())))))))
	G.Read(l.Loss, &l.loss)
}

// withLayers makes a family's build function of a network that gives logits.
func withLayers(network func(*layers) *G.Node) func(*builder) {
	return func(b *builder) {
		l := &layers{builder: b}
		l.conclude(network(l))
		for _, param := range b.params.Nodes() {
			if b.LoRA > 0 && !IsAdapter(param.Name()) {
				b.Frozen = append(b.Frozen, param)
			} else {
				b.Params = append(b.Params, param)
			}
		}
	}
}

func add(x, y *G.Node) *G.Node { return must(nn.Add(x, y)) }
