// Package conformance checks a machine's losses and gradients against answers
// that PyTorch computed. It serves Lockstep's own tests, which run it on each
// device.
package conformance

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// MaxWorld is the most ranks that the model cases have answers for.
const MaxWorld = 3

// Case is one graph in one element type.
type Case struct {
	Name  string
	Dtype tensor.Dtype
}

func (c Case) String() string { return c.Name + "/" + c.Dtype.String() }

// Ops lists the cases of a single expression, which run on one rank.
func Ops() (cases []Case) {
	for _, c := range opCases {
		cases = append(cases, inBothTypes(c.name)...)
	}
	return cases
}

// Models lists the cases of a whole model, which run on 1 to MaxWorld ranks.
func Models() (cases []Case) {
	for _, name := range modelCases {
		cases = append(cases, inBothTypes(name)...)
	}
	return cases
}

func inBothTypes(name string) []Case { return []Case{{name, tensor.Float64}, {name, tensor.Float32}} }

// An answer is PyTorch's float64 result for one case on one rank's data.
type answer struct {
	Name        string
	Rank        int
	Loss        float64
	Grads       map[string][]float64 // every (len/128 | 1)-th element
	Tolerance32 float64
}

//go:embed testdata/gradients.jsonl
var answerLines []byte

var answers = sync.OnceValues(func() ([]answer, error) { return decodeLines[answer](answerLines) })

// Check runs one rank of the case on the machine that newMachine makes. It makes
// two steps with no solver between them, so the second must double the
// gradients. It also checks that rank 0's weights are broadcast, and that no
// input or weight is overwritten. Gorgonia cannot build two graphs at once, so
// calls must not overlap.
func (c Case) Check(rank, world int, newMachine func(g *G.ExprGraph, params G.Nodes) (G.VM, error)) (err error) {
	want, err := answers()
	if err != nil {
		return err
	}
	want = slices.DeleteFunc(slices.Clone(want), func(a answer) bool { return a.Name != c.Name || a.Rank >= world })
	if len(want) != world {
		return fmt.Errorf("%v has answers for %d ranks, not %d", c, len(want), world)
	}
	tolerance := 1e-9
	if c.Dtype == tensor.Float32 {
		tolerance = want[rank].Tolerance32
	}
	m, _ := c.build(rank)
	before := leaves(m)
	if rank > 0 {
		for _, p := range m.Params {
			p.Value().(*tensor.Dense).Zero()
		}
	}
	var loss G.Value
	G.Read(m.Loss, &loss)
	if _, err := G.Grad(m.Loss, m.Params...); err != nil {
		return err
	}
	vm, err := newMachine(m.Graph, m.Params)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, vm.Close()) }()
	// A rank that finds a wrong number goes on, so that all stay in step.
	var wrong error
	for step := 1; step <= 2; step++ {
		if err := vm.RunAll(); err != nil {
			return errors.Join(wrong, err)
		}
		err := errors.Join(
			compare("loss", zoo.Floats(loss), []float64{want[rank].Loss}, tolerance),
			compareGrads(m, want, float64(step)/float64(world), tolerance))
		if !maps.EqualFunc(leaves(m), before, slices.Equal) {
			err = errors.Join(err, errors.New("a parameter or input differs from its initial value"))
		}
		if err != nil && wrong == nil {
			wrong = fmt.Errorf("step %d: %w", step, err)
		}
		vm.Reset()
	}
	return wrong
}

func compareGrads(m *zoo.Model, ranks []answer, scale, tolerance float64) error {
	for _, p := range m.Params {
		grad, err := p.Grad()
		if err != nil {
			return err
		}
		var got []float64
		all := zoo.Floats(grad)
		for i := 0; i < len(all); i += len(all)/128 | 1 {
			got = append(got, all[i])
		}
		want := make([]float64, len(ranks[0].Grads[p.Name()]))
		for _, rank := range ranks {
			for i, g := range rank.Grads[p.Name()] {
				want[i] += scale * g
			}
		}
		if err := compare("gradient of "+p.Name(), got, want, tolerance); err != nil {
			return err
		}
	}
	return nil
}

func compare(what string, got, want []float64, tolerance float64) error {
	if len(got) != len(want) {
		return fmt.Errorf("%s has %d sampled elements, want %d", what, len(got), len(want))
	}
	largest := max(1e-2, slices.Max(want), -slices.Min(want))
	for i := range got {
		if !(math.Abs(got[i]-want[i]) <= tolerance*largest) {
			return fmt.Errorf("%s is %.9g at sample %d, want %.9g", what, got[i], i, want[i])
		}
	}
	return nil
}

func decodeLines[T any](lines []byte) (rows []T, err error) {
	for decoder := json.NewDecoder(bytes.NewReader(lines)); decoder.More(); {
		var row T
		if err := decoder.Decode(&row); err != nil {
			return nil, err
		}
		rows = append(rows, row)
	}
	return rows, nil
}
