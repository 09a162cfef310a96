// This program teaches a tiny language model one line by heart, and saves its
// weights. It then serves them from the file: a predictor scores a whole text,
// and a generator continues several prompts at once.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const line = "all ranks start the same collectives in the same order."

const vocabulary, width, heads = 128, 32, 2

var must = G.Must

func main() {
	dir, err := os.MkdirTemp("", "serve")
	if err != nil {
		log.Fatal(err)
	}
	path := filepath.Join(dir, "model.safetensors")
	if err = train(path); err == nil {
		err = errors.Join(score(path), generate(path))
	}
	if err = errors.Join(err, os.RemoveAll(dir)); err != nil {
		log.Fatal(err)
	}
}

// model is written once, for any length. It knows nothing of a cache.
func model(p *nn.Params, length int) (tokens, logits *G.Node) {
	linear := func(name string, x *G.Node, out int) *G.Node {
		return must(nn.Linear(x, p.Normal(name, 0.1, out, x.Shape()[2]), nil))
	}
	tokens = G.NewMatrix(p.Graph(), tensor.Int, G.WithShape(1, length), G.WithName("tokens"))
	x := must(nn.Embedding(tokens, p.Normal("embedding", 1, vocabulary, width)))
	head := func(name string) *G.Node { return must(nn.SplitHeads(linear(name, x, width), heads)) }
	q, k := must(nn.Rotary(head("q"), 100)), must(nn.Rotary(head("k"), 100))
	attended := must(nn.Attention(q, k, head("v"), nn.AttentionOptions{Causal: true}))
	x = must(G.Add(x, linear("o", must(nn.MergeHeads(attended)), width)))
	x = must(G.Add(x, linear("down", must(nn.SiLU(linear("up", x, 4*width))), width)))
	return tokens, linear("head", must(nn.RMSNorm(x, nil, 1e-5)), vocabulary)
}

func newParams() *nn.Params { return nn.NewParams(G.NewGraph(), tensor.Float32, 1) }

func encode(text string) []int {
	tokens := make([]int, len(text))
	for i := range tokens {
		tokens[i] = int(text[i])
	}
	return tokens
}

func row(text string) *tensor.Dense {
	return tensor.New(tensor.WithShape(1, len(text)), tensor.WithBacking(encode(text)))
}

// withLoss adds the loss of predicting each next character.
func withLoss(p *nn.Params) (tokens, targets, loss *G.Node) {
	tokens, logits := model(p, len(line)-1)
	targets = G.NewMatrix(p.Graph(), tensor.Int, G.WithShape(1, len(line)-1), G.WithName("targets"))
	return tokens, targets, must(nn.CrossEntropy(logits, targets, nn.CrossEntropyOptions{}))
}

func train(path string) error {
	params := newParams()
	tokens, targets, loss := withLoss(params)
	optimizer, err := optim.AdamW(0.01)
	if err != nil {
		return err
	}
	vm, err := ddp.NewMachine(params.Graph(), params.Nodes(), ddp.WithLoss(loss), ddp.WithOptimizer(optimizer))
	if err != nil {
		return err
	}
	defer vm.Close()
	if err := errors.Join(G.Let(tokens, row(line[:len(line)-1])), G.Let(targets, row(line[1:]))); err != nil {
		return err
	}
	for range 200 {
		if err := vm.RunAll(); err != nil {
			return err
		}
	}
	return checkpoint.SaveWeights(path, vm)
}

func score(path string) error {
	tokens, targets, loss := withLoss(newParams())
	predictor, err := ddp.NewPredictor(G.Nodes{tokens, targets}, G.Nodes{loss}, checkpoint.Weights(path))
	if err != nil {
		return err
	}
	defer predictor.Close()
	outputs, err := predictor.Run(row(line[:len(line)-1]), row(line[1:]))
	if err != nil {
		return err
	}
	fmt.Printf("loss %.4f\n", outputs[0].ScalarValue())
	return nil
}

func generate(path string) error {
	params := newParams()
	generator, err := ddp.NewGenerator(func(length int) (tokens, logits *G.Node, err error) {
		tokens, logits = model(params.In(G.NewGraph()), length)
		return tokens, logits, nil
	}, len(line), checkpoint.Weights(path))
	if err != nil {
		return err
	}
	defer generator.Close()

	prompts := []string{"all", "all ranks start", "all ranks start the same collectives in"}
	errs := make([]error, len(prompts))
	var running sync.WaitGroup
	for i, prompt := range prompts {
		running.Go(func() {
			var tokens []int
			tokens, errs[i] = generator.Greedy(encode(prompt), len(line)-len(prompt), '.')
			text := prompt + "|"
			for _, token := range tokens {
				text += string(rune(token))
			}
			fmt.Println(text)
		})
	}
	running.Wait()
	return errors.Join(errs...)
}
