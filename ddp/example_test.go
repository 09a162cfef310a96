package ddp_test

import (
	"fmt"
	"log"
	"time"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// line is the squared error of fitting y = 2a - b.
func line() (g *G.ExprGraph, w, cost *G.Node) {
	g = G.NewGraph()
	x := G.NodeFromAny(g, tensor.New(tensor.WithShape(3, 2), tensor.WithBacking([]float64{1, 0, 0, 1, 1, 1})), G.WithName("x"))
	y := G.NodeFromAny(g, tensor.New(tensor.WithBacking([]float64{2, -1, 1})), G.WithName("y"))
	w = G.NewVector(g, tensor.Float64, G.WithShape(2), G.WithName("w"), G.WithInit(G.Zeroes()))
	return g, w, G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(G.Must(G.Mul(x, w)), y))))))
}

func ExampleNewMachine() {
	g, w, cost := line()
	if _, err := G.Grad(cost, w); err != nil {
		log.Fatal(err)
	}
	// was: vm := G.NewTapeMachine(g, G.BindDualValues(w))
	vm, err := ddp.NewMachine(g, G.Nodes{w})
	if err != nil {
		log.Fatal(err)
	}
	defer vm.Close()
	solver := G.NewVanillaSolver(G.WithLearnRate(0.3))
	for range 100 {
		if err := vm.RunAll(); err != nil {
			log.Fatal(err)
		}
		if err := solver.Step([]G.ValueGrad{w}); err != nil {
			log.Fatal(err)
		}
		vm.Reset()
	}
	fmt.Printf("%.2f\n", w.Value().Data())
	// Output: [2.00 -1.00]
}

func ExampleWithOptimizer() {
	g, w, cost := line()
	optimizer, err := optim.SGD(0.3)
	if err != nil {
		log.Fatal(err)
	}
	vm, err := ddp.NewMachine(g, G.Nodes{w}, ddp.WithLoss(cost), ddp.WithOptimizer(optimizer), ddp.WithSharding(ddp.ShardParams))
	if err != nil {
		log.Fatal(err)
	}
	defer vm.Close()
	for range 100 {
		if err := vm.RunAll(); err != nil {
			log.Fatal(err)
		}
	}
	if err := vm.SyncWeights(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.2f\n", w.Value().Data())
	// Output: [2.00 -1.00]
}

func ExampleSimulate() {
	g, w, cost := line()
	plan, err := ddp.Simulate(g, G.Nodes{w}, ddp.Cluster{World: 64, BitsPerSecond: 10e9, Latency: 20 * time.Microsecond}, ddp.WithLoss(cost))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan.Buckets[0].Kind, plan.Buckets[0].Params)
	// Output: all-reduce [w]
}
