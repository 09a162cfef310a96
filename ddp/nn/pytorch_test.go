package nn_test

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

type function func(x ...*G.Node) (*G.Node, error)

func unary(f func(*G.Node) (*G.Node, error)) function {
	return func(x ...*G.Node) (*G.Node, error) { return f(x[0]) }
}

// optional returns operand i, or nil if the case has none.
func optional(x []*G.Node, i int) *G.Node {
	if i < len(x) {
		return x[i]
	}
	return nil
}

func linear(x ...*G.Node) (*G.Node, error) { return nn.Linear(x[0], x[1], optional(x, 2)) }
func mul(x ...*G.Node) (*G.Node, error)    { return nn.Mul(x[0], x[1]) }

func attention(opts nn.AttentionOptions) function {
	return func(x ...*G.Node) (*G.Node, error) {
		opts.Mask = optional(x, 3)
		return nn.Attention(x[0], x[1], x[2], opts)
	}
}

func convolution(f func(x, weight, bias *G.Node, opts nn.ConvOptions) (*G.Node, error), opts nn.ConvOptions) function {
	return func(x ...*G.Node) (*G.Node, error) { return f(x[0], x[1], optional(x, 2), opts) }
}

func crossEntropy(opts nn.CrossEntropyOptions) function {
	return func(x ...*G.Node) (*G.Node, error) { return nn.CrossEntropy(x[0], x[1], opts) }
}

func lstm(x ...*G.Node) (*G.Node, error) {
	y, last, err := nn.LSTM(x[0], nn.LSTMWeights{Input: x[1], Hidden: x[2], Bias: optional(x, 3)}, nn.LSTMState{H: optional(x, 4), C: optional(x, 5)})
	if err != nil {
		return nil, err
	}
	return nn.Concat(1, must(nn.Reshape(y, y.Shape()[0], -1)), last.H, last.C)
}

type pair = [2]int

// twins are the cases of testdata/pytorch.py.
var twins = map[string]function{
	"GELU": unary(nn.GELU), "GELUTanh": unary(nn.GELUTanh), "SiLU": unary(nn.SiLU), "ReLU": unary(nn.ReLU), "ReLU6": unary(nn.ReLU6),
	"Scale": func(x ...*G.Node) (*G.Node, error) { return nn.Scale(x[0], -0.3) },
	"Add":   func(x ...*G.Node) (*G.Node, error) { return nn.Add(x[0], x[1]) },
	"Mul":   mul, "Mul by a scalar": mul,
	"Reshape": func(x ...*G.Node) (*G.Node, error) { return nn.Reshape(x[0], 3, -1) },
	"Slice":   func(x ...*G.Node) (*G.Node, error) { return nn.Slice(x[0], 1, 1, 3) },
	"Select":  func(x ...*G.Node) (*G.Node, error) { return nn.Select(x[0], -1, -1) },
	"Split": func(x ...*G.Node) (*G.Node, error) {
		parts, err := nn.Split(x[0], -1, 3)
		if err != nil {
			return nil, err
		}
		return G.Add(must(G.HadamardProd(parts[0], parts[2])), parts[1])
	},
	"Concat": func(x ...*G.Node) (*G.Node, error) { return nn.Concat(-1, x[0], x[1], x[0]) },

	"Linear": linear, "Linear of a vector": linear, "Linear to one unit": linear,
	"Embedding":                   func(x ...*G.Node) (*G.Node, error) { return nn.Embedding(x[0], x[1]) },
	"Embedding of sliced ids":     func(x ...*G.Node) (*G.Node, error) { return nn.Embedding(must(nn.Slice(x[0], 1, 1, 3)), x[1]) },
	"Embedding of positions":      func(x ...*G.Node) (*G.Node, error) { return nn.Embedding(must(nn.Positions(x[0])), x[1]) },
	"LayerNorm":                   func(x ...*G.Node) (*G.Node, error) { return nn.LayerNorm(x[0], x[1], x[2], 0.01) },
	"LayerNorm with a bias alone": func(x ...*G.Node) (*G.Node, error) { return nn.LayerNorm(x[0], nil, x[1], 1e-5) },
	"RMSNorm":                     func(x ...*G.Node) (*G.Node, error) { return nn.RMSNorm(x[0], x[1], 0.01) },
	"RMSNorm with no gain":        func(x ...*G.Node) (*G.Node, error) { return nn.RMSNorm(x[0], nil, 1e-6) },
	"LSTM":                        lstm, "LSTM from a state": lstm,

	"SplitHeads":                   func(x ...*G.Node) (*G.Node, error) { return nn.SplitHeads(x[0], 3) },
	"MergeHeads":                   unary(nn.MergeHeads),
	"Rotary":                       func(x ...*G.Node) (*G.Node, error) { return nn.Rotary(x[0], 100) },
	"RotaryWith":                   func(x ...*G.Node) (*G.Node, error) { return nn.RotaryWith(x[0], []float64{0.5, 0.125}) },
	"Attention":                    attention(nn.AttentionOptions{}),
	"Attention causal and grouped": attention(nn.AttentionOptions{Causal: true}),
	"Attention padded":             attention(nn.AttentionOptions{Scale: 0.3}),
	"Attention padded on the left": attention(nn.AttentionOptions{Causal: true}),

	"Conv2D":                             convolution(nn.Conv2D, nn.ConvOptions{}),
	"Conv2D grouped":                     convolution(nn.Conv2D, nn.ConvOptions{Stride: pair{2, 1}, Padding: pair{1, 2}, Dilation: pair{1, 2}, Groups: 2}),
	"Conv2D depthwise":                   convolution(nn.Conv2D, nn.ConvOptions{Stride: pair{2, 2}, Padding: pair{1, 1}, Groups: 3}),
	"Conv2D depthwise with a multiplier": convolution(nn.Conv2D, nn.ConvOptions{Groups: 2}),
	"ConvTranspose2D":                    convolution(nn.ConvTranspose2D, nn.ConvOptions{Stride: pair{2, 2}, Padding: pair{1, 1}, OutputPadding: pair{1, 0}}),
	"ConvTranspose2D grouped":            convolution(nn.ConvTranspose2D, nn.ConvOptions{Dilation: pair{2, 1}, Groups: 2}),
	"AvgPool2D":                          func(x ...*G.Node) (*G.Node, error) { return nn.AvgPool2D(x[0], pair{2, 2}, pair{}, pair{}) },
	"AvgPool2D padded":                   func(x ...*G.Node) (*G.Node, error) { return nn.AvgPool2D(x[0], pair{3, 2}, pair{2, 1}, pair{1, 1}) },
	"GlobalAvgPool2D":                    unary(nn.GlobalAvgPool2D),

	"CrossEntropy":                 crossEntropy(nn.CrossEntropyOptions{}),
	"CrossEntropy of large logits": crossEntropy(nn.CrossEntropyOptions{}),
	"CrossEntropy smoothed":        crossEntropy(nn.CrossEntropyOptions{Ignore: new(0), Smoothing: 0.2}),
	"CrossEntropy summed":          crossEntropy(nn.CrossEntropyOptions{Reduction: nn.Sum}),
	"CrossEntropy unreduced":       crossEntropy(nn.CrossEntropyOptions{Reduction: nn.None}),
	"BCEWithLogits":                func(x ...*G.Node) (*G.Node, error) { return nn.BCEWithLogits(x[0], x[1], nn.Mean) },
	"BCEWithLogits of integers":    func(x ...*G.Node) (*G.Node, error) { return nn.BCEWithLogits(x[0], x[1], nn.None) },
	"Recompute": func(x ...*G.Node) (*G.Node, error) {
		return nn.Recompute(x[0], func(h *G.Node) (*G.Node, error) { return linear(must(nn.SiLU(must(linear(h, x[1])))), x[1]) })
	},
}

type answer struct {
	Name            string
	Operands, Grads []array
	Result, Weights array
}

// runners are the ways in which a graph of nn's nodes can be trained.
var runners = map[string]func(t *testing.T, loss *G.Node, params G.Nodes) G.VM{
	"WithLoss": func(t *testing.T, loss *G.Node, params G.Nodes) G.VM { return machine(t, params, ddp.WithLoss(loss)) },
	"Grad": func(t *testing.T, loss *G.Node, params G.Nodes) G.VM {
		_, err := G.Grad(loss, params...)
		noError(t, err)
		return machine(t, params)
	},
	"tape": func(t *testing.T, loss *G.Node, params G.Nodes) G.VM {
		_, err := G.Grad(loss, params...)
		noError(t, err)
		return G.NewTapeMachine(loss.Graph(), G.BindDualValues(params...))
	},
}

func TestAgainstPyTorch(t *testing.T) {
	file, err := os.Open("testdata/pytorch.jsonl")
	noError(t, err)
	defer file.Close()
	answers := 0
	for lines := json.NewDecoder(file); lines.More(); answers++ {
		var a answer
		noError(t, lines.Decode(&a))
		for dtype, tolerance := range map[tensor.Dtype]float64{tensor.Float32: 1e-5, tensor.Float64: 1e-12} {
			for name, runner := range runners {
				t.Run(fmt.Sprint(a.Name, "/", dtype, "/", name), func(t *testing.T) {
					g := G.NewGraph()
					var operands, params G.Nodes
					for i, operand := range a.Operands {
						operands = append(operands, operand.leaf(g, dtype, fmt.Sprint("operand ", i)))
						if !operand.Integer {
							params = append(params, operands[i])
						}
					}
					y, err := twins[a.Name](operands...)
					noError(t, err)
					if fmt.Sprint([]int(y.Shape())) != fmt.Sprint(a.Result.Shape) {
						t.Fatalf("the shape is %v, want %v", y.Shape(), a.Result.Shape)
					}
					var result G.Value
					G.Read(y, &result)
					noError(t, runner(t, total(must(nn.Mul(y, a.Weights.leaf(g, dtype, "weights")))), params).RunAll())
					wantClose(t, "the result", floats(result), a.Result.Data, tolerance)
					for i, param := range params {
						wantClose(t, "the gradient of "+param.Name(), gradient(t, param), a.Grads[i].Data, tolerance)
					}
				})
			}
		}
	}
	if answers != len(twins) {
		t.Errorf("there are %d answers for %d cases", answers, len(twins))
	}
}
