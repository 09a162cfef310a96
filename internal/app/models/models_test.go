package models

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
)

func build(t *testing.T, c Config) *Model {
	t.Helper()
	m, err := New(c)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// The counts are those that bench/torch_train.py prints.
func TestParameterCountsArePyTorchs(t *testing.T) {
	for name, want := range map[string]int{
		"mlp": 3962890, "cnn": 824458, "gpt": 3323648, "resnet": 56362, "lstm": 1181952,
		"llama": 22678016, "encoder": 3661316, "mobilenet": 56090, "recsys": 70433282,
	} {
		if got := build(t, Config{Name: name, Pretrained: true}).ParamCount(); got != want {
			t.Errorf("%s has %d parameters, want %d", name, got, want)
		}
	}
}

func TestOddSizesBuild(t *testing.T) {
	for _, name := range Names() {
		for _, c := range []Config{{Width: 8, Depth: 1, Batch: 1}, {Width: 12, Depth: 3, Batch: 3}, {Width: 256, Depth: 1, Batch: 2}} {
			c.Name, c.Pretrained = name, true
			if name == "llama" || name == "encoder" {
				c.Width = 128
			}
			m := build(t, c)
			if got, want := m.Logits.Shape(), c.Batch*m.Positions*m.Classes; got.TotalSize() != want || got[len(got)-1] != m.Classes {
				t.Errorf("%+v: logits have shape %v, want %d values", c, got, want)
			}
		}
	}
}

func TestWeightsDependOnTheSeedAlone(t *testing.T) {
	head := func(seed uint64, batch int) []float32 {
		m := build(t, Config{Name: "mlp", Width: 8, Batch: batch, Seed: seed})
		return m.Params[len(m.Params)-2].Value().Data().([]float32)
	}
	if !slices.Equal(head(1, 2), head(1, 5)) || slices.Equal(head(1, 2), head(2, 2)) {
		t.Error("weights must follow the seed, and not the batch")
	}
}

func TestTapeMachineTrainsThem(t *testing.T) {
	for _, c := range []Config{{Name: "mlp"}, {Name: "cnn", Sample: []int{1, 8, 8}}, {Name: "gpt", Sample: []int{6}}} {
		c.Width, c.Depth, c.Batch = 8, 2, 4
		m := build(t, c)
		if _, err := G.Grad(m.Loss, m.Params...); err != nil {
			t.Fatal(err)
		}
		vm, solver := G.NewTapeMachine(m.Graph, G.BindDualValues(m.Params...)), G.NewAdamSolver(G.WithLearnRate(0.01))
		var losses []float64
		for range 10 {
			m.Randomize(rand.New(rand.NewPCG(1, 2)))
			if err := vm.RunAll(); err != nil {
				t.Fatal(err)
			}
			if err := solver.Step(G.NodesToValueGrads(m.Params)); err != nil {
				t.Fatal(err)
			}
			vm.Reset()
			losses = append(losses, m.LastLoss())
		}
		if guess := math.Log(float64(m.Classes)); math.Abs(losses[0]-guess) > 0.5 || !(losses[9] < losses[0]-0.1) {
			t.Errorf("%s: losses %v do not fall from about %.2f", c.Name, losses, guess)
		}
	}
}

func TestBadSizesAreNamed(t *testing.T) {
	for want, c := range map[string]Config{
		`no model "rnn"`:  {Name: "rnn"},
		"width is -1":     {Name: "mlp", Width: -1},
		"depth is 5000":   {Name: "mlp", Depth: 5000},
		"batch is -2":     {Name: "mlp", Batch: -2},
		"multiple of 4":   {Name: "gpt", Width: 30},
		"multiple of 128": {Name: "llama", Width: 192},
		"its parameters":  {Name: "recsys", Width: 1 << 12},
		"reads images":    {Name: "cnn", Sample: []int{13}},
		"too small":       {Name: "cnn", Depth: 5},
		"past the limit":  {Name: "mlp", Width: 1 << 20},
		"parameters":      {Name: "mlp", Width: 1 << 14, Depth: 100},
	} {
		if _, err := New(c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", c, err, want)
		}
	}
}
