package conformance

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

var update = flag.Bool("update", false, "rewrite testdata/gradients.jsonl with the PyTorch of $LOCKSTEP_PYTHON")

// The tape is right on some cases and known to be wrong on others, which shows
// that Check can tell the two apart.
func TestCheckTellsRightFromWrong(t *testing.T) {
	tape := func(g *G.ExprGraph, params G.Nodes) (G.VM, error) {
		return G.NewTapeMachine(g, G.BindDualValues(params...)), nil
	}
	for name, right := range map[string]bool{"MatMul": true, "mlp": true, "InverseSqrt+": false, "Outer": false} {
		if err := (Case{name, tensor.Float64}).Check(0, 1, tape); (err == nil) != right {
			t.Errorf("%s on the tape: error %v, want right=%v", name, err, right)
		}
	}
}

// To add a case, add it to cases.go and run this test with -update.
func TestUpdateAnswers(t *testing.T) {
	if !*update {
		t.Skip("needs -update")
	}
	var inputs bytes.Buffer
	for _, c := range opCases {
		dump(t, &inputs, c.name, 0)
	}
	for _, name := range modelCases {
		for rank := range MaxWorld {
			dump(t, &inputs, name, rank)
		}
	}
	python := exec.Command(os.Getenv("LOCKSTEP_PYTHON"), "-B", "testdata/expect.py")
	python.Stdin, python.Stderr = &inputs, os.Stderr
	lines, err := python.Output()
	if err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile("testdata/gradients.jsonl", lines, 0o666); err != nil {
		t.Fatal(err)
	}
}

func dump(t *testing.T, to *bytes.Buffer, name string, rank int) {
	m, torch := Case{name, tensor.Float64}.build(rank)
	line := struct {
		Name   string               `json:"name"`
		Rank   int                  `json:"rank"`
		Torch  string               `json:"torch"`
		Values map[string][]float64 `json:"values"`
		Shapes map[string][]int     `json:"shapes"`
		Params []string             `json:"params"`
	}{Name: name, Rank: rank, Torch: torch, Values: leaves(m), Shapes: map[string][]int{}}
	for _, n := range slices.Concat(m.Params, m.Frozen, m.Inputs) {
		line.Shapes[n.Name()] = append([]int{}, n.Value().Shape()...)
	}
	for _, p := range m.Params {
		line.Params = append(line.Params, p.Name())
	}
	if err := json.NewEncoder(to).Encode(line); err != nil {
		t.Fatal(err)
	}
}
