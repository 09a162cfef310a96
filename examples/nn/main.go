// This program trains a small transformer encoder, written with ddp/nn, to say
// whether a padded sequence holds more ones than twos.
package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const batch, length, width, heads, steps = 32, 12, 32, 4, 300

// The tokens. Padding is 0, so that the tokens are their own attention mask.
const one, two, start, vocabulary = 1, 2, 3, 4

var must = G.Must

func main() {
	if err := train(); err != nil {
		log.Fatal(err)
	}
}

func linear(p *nn.Params, name string, x *G.Node, out int) *G.Node {
	in := x.Shape()[x.Dims()-1]
	return must(nn.Linear(x, p.Uniform(name+".weight", 1/math.Sqrt(float64(in)), out, in), p.Zeros(name+".bias", out)))
}

func norm(p *nn.Params, name string, x *G.Node) *G.Node {
	return must(nn.LayerNorm(x, p.Ones(name+".weight", width), p.Zeros(name+".bias", width), 1e-5))
}

func encoder(p *nn.Params, tokens *G.Node) (logits *G.Node, err error) {
	x := must(nn.Embedding(tokens, p.Normal("tokens", 1, vocabulary, width)))

	qkv, err := nn.Split(linear(p, "qkv", x, 3*width), -1, 3)
	if err != nil {
		return nil, err
	}
	for i := range qkv {
		qkv[i] = must(nn.SplitHeads(qkv[i], heads))
	}
	attended := must(nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{Mask: tokens}))
	x = norm(p, "norm1", must(G.Add(x, linear(p, "mix", must(nn.MergeHeads(attended)), width))))

	hidden := must(nn.Dropout(must(nn.GELU(linear(p, "up", x, 4*width))), 0.1))
	x = norm(p, "norm2", must(G.Add(x, linear(p, "down", hidden, width))))
	return linear(p, "head", must(nn.Select(x, 1, 0)), 2), nil
}

func draw(random *rand.Rand) (tokens, labels *tensor.Dense) {
	ids, classes := make([]int, batch*length), make([]int, batch)
	for row := range batch {
		ids[row*length] = start
		count := 1 + 2*random.IntN(length/2) // odd, so that there is no tie
		ones := 0
		for i := 1; i <= count; i++ {
			ids[row*length+i] = two
			if random.IntN(2) == 0 {
				ids[row*length+i], ones = one, ones+1
			}
		}
		if 2*ones > count {
			classes[row] = 1
		}
	}
	return tensor.New(tensor.WithShape(batch, length), tensor.WithBacking(ids)), tensor.New(tensor.WithBacking(classes))
}

func train() error {
	g := G.NewGraph()
	params := nn.NewParams(g, tensor.Float32, 1)
	tokens := G.NewMatrix(g, tensor.Int, G.WithShape(batch, length), G.WithName("tokens"))
	labels := G.NewVector(g, tensor.Int, G.WithShape(batch), G.WithName("labels"))
	loss := must(nn.CrossEntropy(must(encoder(params, tokens)), labels, nn.CrossEntropyOptions{}))

	optimizer, err := optim.AdamW(3e-3)
	if err != nil {
		return err
	}
	vm, err := ddp.NewMachine(g, params.Nodes(), ddp.WithLoss(loss), ddp.WithOptimizer(optimizer))
	if err != nil {
		return err
	}
	defer vm.Close()

	random := rand.New(rand.NewPCG(1, uint64(vm.Rank()))) // each rank draws its own batches
	for step := 1; step <= steps; step++ {
		x, y := draw(random)
		if err := errors.Join(G.Let(tokens, x), G.Let(labels, y)); err != nil {
			return err
		}
		if err := vm.RunAll(); err != nil {
			return err
		}
		if vm.Rank() == 0 && (step == 1 || step%100 == 0) {
			fmt.Printf("step %d loss %.4f\n", step, loss.Value().Data())
		}
	}
	return nil
}
