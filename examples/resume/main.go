// This program fits a curve with a sampler, an optimizer and checkpoints. Stop
// it at any time and start it again: it goes on from the last epoch that it
// finished, with any number of ranks.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"math"
	"math/rand/v2"
	"path/filepath"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const samples, batch, width, seed = 1024, 16, 32, 1

func main() {
	dir := flag.String("dir", "checkpoints", "where to save and resume from")
	epochs := flag.Int("epochs", 20, "stop after this epoch")
	flag.Parse()
	if err := train(*dir, *epochs); err != nil {
		log.Fatal(err)
	}
}

type model struct {
	x, y, cost *G.Node
	params     G.Nodes
}

func newModel(g *G.ExprGraph) (m model) {
	// Gorgonia's initialisers take their seed from the clock.
	random := rand.New(rand.NewPCG(seed, 0))
	param := func(name string, scale float64, shape ...int) *G.Node {
		values := make([]float64, tensor.Shape(shape).TotalSize())
		for i := range values {
			values[i] = scale * random.NormFloat64()
		}
		node := G.NodeFromAny(g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), G.WithName(name))
		m.params = append(m.params, node)
		return node
	}
	m.x = G.NewVector(g, tensor.Float64, G.WithShape(batch), G.WithName("x"))
	m.y = G.NewVector(g, tensor.Float64, G.WithShape(batch), G.WithName("y"))
	hidden := G.Must(G.OuterProd(m.x, param("slopes", 1, width)))
	hidden = G.Must(G.Tanh(G.Must(G.BroadcastAdd(hidden, param("offsets", 1, 1, width), nil, []byte{0}))))
	miss := G.Must(G.Sub(G.Must(G.Mul(hidden, param("mix", 0.1, width))), m.y))
	m.cost = G.Must(G.Mean(G.Must(G.Square(miss))))
	return m
}

// feed binds points of a sine wave.
func (m model) feed(indices []int) error {
	xs, ys := make([]float64, batch), make([]float64, batch)
	for i, index := range indices {
		xs[i] = 6*float64(index)/samples - 3
		ys[i] = math.Sin(xs[i])
	}
	return errors.Join(G.Let(m.x, tensor.New(tensor.WithBacking(xs))), G.Let(m.y, tensor.New(tensor.WithBacking(ys))))
}

func train(dir string, epochs int) error {
	g := G.NewGraph()
	m := newModel(g)
	optimizer, err := optim.AdamW(0.02, optim.WithCosineSchedule(20, 600, 0.05))
	if err != nil {
		return err
	}
	vm, err := ddp.NewMachine(g, m.params, ddp.WithLoss(m.cost), ddp.Keep(m.cost), ddp.WithOptimizer(optimizer))
	if err != nil {
		return err
	}
	defer vm.Close()
	sampler, err := ddp.NewSampler(samples, vm.Rank(), vm.WorldSize(), seed, ddp.WithBatchSize(batch), ddp.WithDroppedTail())
	if err != nil {
		return err
	}

	run := checkpoint.Run{Machine: vm, Sampler: sampler}
	if _, err := checkpoint.Load(dir, run); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for epoch := sampler.Position().Epoch; epoch < epochs; epoch++ {
		total, steps := 0.0, 0.0
		for ; sampler.Position().Epoch == epoch; steps++ {
			if err := m.feed(sampler.Next()); err != nil {
				return err
			}
			if err := vm.RunAll(); err != nil { // which also updates the weights
				return err
			}
			total += m.cost.Value().Data().(float64)
			vm.Reset()
		}
		loss, err := vm.Average(steps, total/steps)
		if err != nil {
			return err
		}
		if err := checkpoint.Save(filepath.Join(dir, "curve.safetensors"), run, nil); err != nil {
			return err
		}
		if vm.Rank() == 0 {
			fmt.Printf("epoch %d loss %v\n", epoch+1, loss[0])
		}
	}
	return nil
}
