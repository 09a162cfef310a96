// Dropin is a Gorgonia program with the one-line change and nothing more, on
// real images: Gorgonia's own Grad, softmax and Adam. It prints the median of
// its last 100 steps. -solver optim swaps in ddp/optim's Adam, and -solver plan
// gives that to WithOptimizer.
package main

import (
	"compress/gzip"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
)

const batch, steps = 128, 200

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func idx(dir, name string, header int) []byte {
	return must(io.ReadAll(must(gzip.NewReader(must(os.Open(filepath.Join(dir, name)))))))[header:]
}

func main() {
	dir, solverName := flag.String("data", "", "Fashion-MNIST"), flag.String("solver", "gorgonia", "gorgonia, optim or plan")
	flag.Parse()
	images, labels := idx(*dir, "train-images-idx3-ubyte.gz", 16), idx(*dir, "train-labels-idx1-ubyte.gz", 8)

	g := G.NewGraph()
	xs, ys := make([]float32, batch*784), make([]float32, batch*10)
	x := G.NodeFromAny(g, tensor.New(tensor.WithShape(batch, 784), tensor.WithBacking(xs)), G.WithName("x"))
	y := G.NodeFromAny(g, tensor.New(tensor.WithShape(batch, 10), tensor.WithBacking(ys)), G.WithName("y"))
	var params G.Nodes
	h := x
	for i, out := range []int{1024, 1024, 1024, 1024, 10} {
		in := h.Shape()[1]
		w := G.NewMatrix(g, tensor.Float32, G.WithShape(in, out), G.WithName(fmt.Sprint("w", i)), G.WithInit(G.GlorotU(1)))
		b := G.NewMatrix(g, tensor.Float32, G.WithShape(1, out), G.WithName(fmt.Sprint("b", i)), G.WithInit(G.Zeroes()))
		params = append(params, w, b)
		h = must(G.BroadcastAdd(must(G.Mul(h, w)), b, nil, []byte{0}))
		if out != 10 {
			h = must(G.Rectify(h))
		}
	}
	cost := must(G.Mul(must(G.Sum(must(G.HadamardProd(must(G.LogSoftMax(h)), y)))), G.NewConstant(float32(-1.0/batch))))
	var loss G.Value
	G.Read(cost, &loss)
	must(G.Grad(cost, params...))

	var solver G.Solver = G.NewAdamSolver(G.WithLearnRate(1e-3))
	var opts []ddp.Option
	if *solverName != "gorgonia" {
		solver = must(optim.Adam(1e-3))
	}
	if *solverName == "plan" {
		opts = append(opts, ddp.WithOptimizer(solver))
	}
	vm := must(ddp.NewMachine(g, params, opts...))
	defer vm.Close()

	var times []float64
	for step := range steps {
		clear(ys)
		for row := range batch {
			sample := ((step*vm.WorldSize()+vm.Rank())*batch + row) % len(labels)
			for i, pixel := range images[sample*784 : (sample+1)*784] {
				xs[row*784+i] = (float32(pixel) - 73) / 90
			}
			ys[row*10+int(labels[sample])] = 1
		}
		began := time.Now()
		check(vm.RunAll())
		check(solver.Step(G.NodesToValueGrads(params)))
		vm.Reset()
		times = append(times, time.Since(began).Seconds()*1e3)
	}
	if vm.Rank() == 0 {
		late := slices.Sorted(slices.Values(times[steps/2:]))
		fmt.Printf("{\"step_ms\": %.2f, \"loss\": %v}\n", late[len(late)/2], loss.Data())
	}
}
