// Package measure times instructions and links on the device that will run
// them, on scratch memory, so it needs no inputs and changes no state.
package measure

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Measuring stops at this many estimated seconds or kinds of instruction; the
// rest are estimated at the pace that those showed.
const (
	secondsBudget = 0.15
	kindsBudget   = 256
)

// Instructions adds to the model the times of the kinds of instruction that
// weigh most in a program. Fallback ops are never run.
func Instructions(dev device.Device, p program.Program, rule prim.Rule, model *cost.Model) error {
	var trial program.Program
	signatures := map[*program.Instr]string{}
	for _, k := range heaviestKinds(p, model) {
		trial = append(trial, onScratch(k.example)...)
		signatures[trial[len(trial)-1]] = k.signature
	}
	if len(trial) == 0 {
		return nil
	}
	executor := exec.New(dev, exec.Groups{})
	defer executor.Release()
	x, err := executor.Load(trial, true)
	if err != nil {
		return err
	}
	if model.Measured == nil {
		model.Measured = map[string]float64{}
	}
	var measured, estimated float64
	for range 2 { // the first run also pays for fresh pages
		if err := x.Run(&program.Step{Rule: rule}, exec.Kind{Sync: true}, nil); err != nil {
			return err
		}
		measured, estimated = 0, 0
		for span := range x.ComputeSpans() {
			if signature, ok := signatures[span.Instr]; ok {
				seconds := span.End.Sub(span.Start).Seconds()
				model.Measured[signature] = min(seconds, cmp.Or(model.Measured[signature], seconds))
				measured, estimated = measured+model.Measured[signature], estimated+cost.Estimate(span.Instr)
			}
		}
	}
	model.Pace = cmp.Or(model.Pace, measured/estimated)
	return nil
}

// isMeasurable leaves out what the executor runs itself, and what reads a few
// rows of a table, for which the scratch memory would have to be as large as that.
func isMeasurable(in *program.Instr) bool {
	return in.Op < program.Host && in.Op != program.Gather && !cost.ByRows(in)
}

type kind struct {
	signature string
	example   *program.Instr
	total     float64
}

func heaviestKinds(p program.Program, model *cost.Model) []*kind {
	var kinds []*kind
	bySignature := map[string]*kind{}
	for _, in := range p {
		signature := cost.Signature(in)
		if _, known := model.Measured[signature]; known || !isMeasurable(in) {
			continue
		}
		if bySignature[signature] == nil {
			bySignature[signature] = &kind{signature: signature, example: in}
			kinds = append(kinds, bySignature[signature])
		}
		bySignature[signature].total += cost.Estimate(in)
	}
	slices.SortStableFunc(kinds, func(a, b *kind) int { return cmp.Compare(b.total, a.total) })
	spent := 0.0
	kinds = slices.DeleteFunc(kinds, func(k *kind) bool {
		seconds := cost.Estimate(k.example)
		if spent+seconds > secondsBudget {
			return true
		}
		spent += seconds
		return false
	})
	return kinds[:min(len(kinds), kindsBudget)]
}

// onScratch returns instructions that fill new buffers, and then the given one on them.
func onScratch(in *program.Instr) program.Program {
	var trial program.Program
	clone := *in
	clone.In, clone.Out, clone.Phase, clone.Group = slices.Clone(in.In), slices.Clone(in.Out), program.Forward, 0
	for operand := range clone.Operands() {
		buffer := &program.Buffer{Name: "scratch", DType: operand.DType(), Len: operand.Span()}
		if buffer.DType.IsFloat() {
			trial = append(trial, program.Fill(program.Contiguous(buffer, 0, buffer.Len), 0.5))
		} else {
			buffer.Class = program.State // zeros are valid indices
		}
		operand.Buffer, operand.Offset, operand.Shifts = buffer, 0, nil
	}
	return append(trial, &clone)
}
