// This program teaches a small network which points lie inside a circle. The
// folders "before" and "after" differ only in how they make the machine.
package main

import (
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/lockstep/lockstep/ddp"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const batch, width, steps = 64, 32, 1500

// draw returns points with a constant third coordinate, which serves as a bias.
// Every process draws its own.
func draw() (points, inside *tensor.Dense) {
	var xs, ys []float32
	for range batch {
		a, b, y := 4*rand.Float32()-2, 4*rand.Float32()-2, float32(0)
		if a*a+b*b < 2.5 {
			y = 1
		}
		xs, ys = append(xs, a, b, 1), append(ys, y)
	}
	return tensor.New(tensor.WithShape(batch, 3), tensor.WithBacking(xs)), tensor.New(tensor.WithBacking(ys))
}

func main() {
	g := G.NewGraph()
	x := G.NewMatrix(g, tensor.Float32, G.WithShape(batch, 3), G.WithName("x"))
	y := G.NewVector(g, tensor.Float32, G.WithShape(batch), G.WithName("y"))
	w0 := G.NewMatrix(g, tensor.Float32, G.WithShape(3, width), G.WithName("w0"), G.WithInit(G.Gaussian(0, 0.5)))
	w1 := G.NewVector(g, tensor.Float32, G.WithShape(width), G.WithName("w1"), G.WithInit(G.Gaussian(0, 0.1)))
	params := G.Nodes{w0, w1}

	guess := G.Must(G.Sigmoid(G.Must(G.Mul(G.Must(G.Rectify(G.Must(G.Mul(x, w0)))), w1))))
	cost := G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(guess, y))))))
	var loss G.Value
	G.Read(cost, &loss)
	_, err := G.Grad(cost, params...)
	check(err)

	vm, err := ddp.NewMachine(g, params)
	check(err)
	defer vm.Close()

	solver, recent := G.NewAdamSolver(G.WithLearnRate(0.01)), float32(0)
	for step := 1; step <= steps; step++ {
		points, inside := draw()
		check(G.Let(x, points))
		check(G.Let(y, inside))
		check(vm.RunAll())
		check(solver.Step(G.NodesToValueGrads(params)))
		vm.Reset()
		if recent += loss.Data().(float32); step%500 == 0 {
			fmt.Printf("step %d loss %.4f\n", step, recent/500)
			recent = 0
		}
	}
	fmt.Printf("first weight %v\n", w0.Value().Data().([]float32)[0])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
