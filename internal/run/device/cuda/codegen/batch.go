package codegen

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// LowerBatch plans instructions that may run at the same time. Its Refs count
// the operands of all of them, in order.
func LowerBatch(instrs []*program.Instr, precision device.Precision) (*Plan, error) {
	batch, operands := new(Plan), 0
	var stages [][]Call // the first call of each instruction, the second, and so on
	for _, instr := range instrs {
		p, err := lower(instr, &Plan{Scratch: batch.Scratch, Counters: batch.Counters, precision: precision}, operands)
		if err != nil {
			return nil, err
		}
		batch.Scratch, batch.Counters, operands = p.Scratch, p.Counters, operands+len(instr.In)+len(instr.Out)
		for i, call := range p.Calls {
			if i == len(stages) {
				stages = append(stages, nil)
			}
			stages[i] = append(stages[i], call)
		}
	}
	for _, stage := range stages {
		batch.Calls = append(batch.Calls, merge(stage)...)
	}
	return batch, nil
}

// together lets the calls from first on, which must be independent, share launches.
func (p *Plan) together(first int) { p.Calls = append(p.Calls[:first], merge(p.Calls[first:])...) }

// merge makes one launch of the kernels that have the same source.
func merge(calls []Call) (merged []Call) {
	var groups [][]*Kernel
	for _, call := range calls {
		if call.Kernel == nil || call.Kernel.builder == nil {
			merged = append(merged, call)
			continue
		}
		at := slices.IndexFunc(groups, func(group []*Kernel) bool { return group[0].sharesLaunch(call.Kernel) })
		if at < 0 {
			at, groups = len(groups), append(groups, nil)
		}
		groups[at] = append(groups[at], call.Kernel)
	}
	for _, group := range groups {
		merged = append(merged, Call{Kernel: join(group)})
	}
	return merged
}

func (k *Kernel) sharesLaunch(other *Kernel) bool {
	return k.Source == other.Source && slices.EqualFunc(k.Params, other.Params, func(a, b Param) bool { return a.key == b.key })
}

// join lays the grids of kernels end to end. Their arguments become the rows of
// a table, in which each block looks up its own:
//
//	first block   weights   points
//	0             0x7f00    600      blocks 0 to 2
//	3             0x9a00    100      block 3
//
// What changes from step to step stays an argument, so the table is sent once.
func join(kernels []*Kernel) *Kernel {
	first := kernels[0]
	if len(kernels) == 1 {
		return first
	}
	var table []Param
	blocks := 0
	for _, k := range kernels {
		table = append(table, Param{Bits: uint64(blocks)})
		table = append(table, slices.DeleteFunc(slices.Clone(k.Params), func(p Param) bool { return p.OfStep != nil })...)
		blocks += k.Blocks
	}
	params := []Param{{ctype: "const u64*", name: "batch_table", Table: table}, {ctype: "int", name: "batch_items", Bits: uint64(len(kernels))}}
	var opening strings.Builder
	fmt.Fprintf(&opening, "const u64* batch_item = find_item(batch_table, batch_items, %d);\n", len(table)/len(kernels))
	opening.WriteString("const u32 block = blockIdx.x - (u32)batch_item[0];\n")
	column := 0
	for _, p := range first.Params {
		if p.OfStep != nil {
			params = append(params, p)
			continue
		}
		column++
		fmt.Fprintf(&opening, "%[1]s %[2]s = argument<%[1]s>(batch_item[%[3]d]);\n", p.ctype, p.name, column)
	}
	joined := first.builder.kernel(blocks, params, opening.String())
	joined.builder = nil // it cannot be joined again
	return joined
}
