// Command outside prints a gradient that is the mean of the ranks' inputs.
package main

import (
	"fmt"
	"log"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	g := G.NewGraph()
	w := G.NewVector(g, G.Float64, G.WithName("w"), G.WithShape(2), G.WithInit(G.Ones()))
	x := G.NewVector(g, G.Float64, G.WithName("x"), G.WithShape(2))
	_, err := G.Grad(G.Must(G.Sum(G.Must(G.HadamardProd(w, x)))), w)
	check(err)
	vm, err := ddp.NewMachine(g, G.Nodes{w})
	check(err)
	defer vm.Close()
	own := float64(vm.Rank() + 1)
	check(G.Let(x, tensor.New(tensor.WithBacking([]float64{own, own}))))
	check(vm.RunAll())
	gradient, err := w.Grad()
	check(err)
	fmt.Printf("rank %d: %v\n", vm.Rank(), gradient.Data())
}
