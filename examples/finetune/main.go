// Finetune adapts a model to a new text with LoRA. So that it needs no download,
// it first trains the base model itself, on another text.
//
//	go run ./finetune -dir /tmp/tuned
package main

import (
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
)

const (
	oldText = "the quick brown fox jumps over the lazy dog. "
	newText = "the lazy brown dog jumps over the quick fox! "

	batch, context, width, hidden, vocabulary, rank = 32, 6, 8, 64, 128, 4
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// model predicts a character from the few before it.
type model struct {
	vm              *ddp.Machine
	tokens, targets []int
	loss            G.Value
	// a and b are the adapter: the hidden layer computes with its weight plus b·a.
	a, b *G.Node
}

func newModel(adapted bool) *model {
	m := &model{tokens: make([]int, batch*context), targets: make([]int, batch)}
	g := G.NewGraph()
	p := nn.NewParams(g, tensor.Float32, 1)
	tokens := G.NodeFromAny(g, tensor.New(tensor.WithShape(batch, context), tensor.WithBacking(m.tokens)), G.WithName("tokens"))
	targets := G.NodeFromAny(g, tensor.New(tensor.WithShape(batch), tensor.WithBacking(m.targets)), G.WithName("targets"))
	table, weight, head := p.Normal("table", 1, vocabulary, width), p.Uniform("hidden", 0.15, hidden, context*width), p.Uniform("head", 0.1, vocabulary, hidden)
	trained, frozen := p.Nodes(), G.Nodes{}

	x := must(nn.Reshape(must(nn.Embedding(tokens, table)), batch, -1))
	h := must(nn.Linear(x, weight, nil))
	if adapted {
		// b starts at zero, so training starts from the base model.
		m.a, m.b = p.Uniform("lora.a", 0.15, rank, context*width), p.Zeros("lora.b", hidden, rank)
		h = must(nn.Add(h, must(nn.Linear(must(nn.Linear(x, m.a, nil)), m.b, nil))))
		trained, frozen = G.Nodes{m.a, m.b}, trained
	}
	loss := must(nn.CrossEntropy(must(nn.Linear(must(nn.GELU(h)), head, nil)), targets, nn.CrossEntropyOptions{}))
	G.Read(loss, &m.loss)
	m.vm = must(ddp.NewMachine(g, trained, ddp.WithLoss(loss), ddp.WithFrozen(frozen...), ddp.WithOptimizer(must(optim.Adam(0.01)))))
	return m
}

func (m *model) fill(text string, start func(row int) int) {
	for row := range batch {
		sample := strings.Repeat(text, 2)[start(row):]
		for i := range context {
			m.tokens[row*context+i] = int(sample[i])
		}
		m.targets[row] = int(sample[context])
	}
}

func (m *model) train(text string) {
	random := rand.New(rand.NewPCG(1, uint64(m.vm.Rank())))
	for range 300 {
		m.fill(text, func(int) int { return random.IntN(len(text)) })
		check(m.vm.RunAll())
		m.vm.Reset()
	}
}

func (m *model) report(name string) {
	m.fill(newText, func(row int) int { return row })
	check(m.vm.Evaluate())
	if m.vm.Rank() == 0 {
		fmt.Printf("%s: loss %.4f on the new text\n", name, m.loss.Data())
	}
	m.vm.Reset()
}

// merge adds b·a to the copy of the hidden layer's weight that is being saved.
func (m *model) merge(name string, weight []float32) error {
	if name != "hidden" {
		return nil
	}
	product, err := tensor.MatMul(m.b.Value().(tensor.Tensor), m.a.Value().(tensor.Tensor))
	if err != nil {
		return err
	}
	for i, change := range product.Data().([]float32) {
		weight[i] += change
	}
	return nil
}

func main() {
	dir := flag.String("dir", "tuned", "folder for base.safetensors and merged.safetensors")
	flag.Parse()
	check(os.MkdirAll(*dir, 0o777))
	basePath, mergedPath := filepath.Join(*dir, "base.safetensors"), filepath.Join(*dir, "merged.safetensors")

	base := newModel(false)
	defer base.vm.Close()
	base.train(oldText)
	check(checkpoint.SaveWeights(basePath, base.vm))

	// Neither file has the adapter.
	withoutAdapter := checkpoint.WithNames(func(name string) string {
		if strings.HasPrefix(name, "lora.") {
			return ""
		}
		return name
	})
	tuned := newModel(true)
	defer tuned.vm.Close()
	check(checkpoint.LoadWeights(basePath, tuned.vm, withoutAdapter))
	tuned.report("base")
	tuned.train(newText)
	tuned.report("tuned")
	check(tuned.vm.SyncWeights())
	check(checkpoint.SaveWeights(mergedPath, tuned.vm, withoutAdapter, checkpoint.WithEdit(tuned.merge)))

	// The merged weights fit the model that has no adapter.
	check(checkpoint.LoadWeights(mergedPath, base.vm))
	base.report("merged")
}
