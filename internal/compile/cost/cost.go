// Package cost says how long instructions and collectives take, in seconds.
package cost

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/lockstep/lockstep/internal/program"
)

// Copy estimates moving bytes between the host and a GPU, at the rate that PCIe
// and a copy into pinned memory allow.
func Copy(bytes int) float64 { return float64(bytes) / 10e9 }

// Model holds all that is known of one rank's speed.
type Model struct {
	Links [program.ScopeCount]Link
	// Measured holds times by Signature.
	Measured map[string]float64
	// Pace is measured time over Estimate, for what was not measured; 0 means 1.
	Pace float64
	// Straggle is the share by which the slowest rank computes longer than this one.
	Straggle float64
}

// Instr returns the time of an instruction on the compute stream.
func (m *Model) Instr(in *program.Instr) float64 {
	if len(m.Measured) > 0 {
		if seconds, ok := m.Measured[Signature(in)]; ok {
			return seconds
		}
	}
	if m.Pace > 0 {
		return m.Pace * Estimate(in)
	}
	return Estimate(in)
}

// Collective returns the time of a Start's collective.
func (m *Model) Collective(start *program.Instr) float64 {
	return m.Links[start.Collective.Scope].Time(start.Collective.Kind, Bytes(start))
}

// Bytes returns the usual size of a Start's vector.
func Bytes(start *program.Instr) int {
	return cmp.Or(start.Collective.Expected, start.Out[0].Count()) * start.Out[0].DType().Size()
}

// Signature is the same for instructions that take the same time.
func Signature(in *program.Instr) string {
	key := []byte{byte(in.Op)}
	if in.Expr != nil {
		for _, term := range in.Expr.Terms {
			key = append(key, byte(term.Fn))
		}
	}
	switch in.Op {
	case program.Attention, program.AttentionGrad:
		key = fmt.Append(key, in.Attention)
	case program.Table:
		key = append(key, byte(in.Stage))
	}
	if in.Window.Size[0] > 0 {
		key = fmt.Append(key, in.Window)
	}
	for operand := range in.Operands() {
		key = append(key, byte(operand.DType()), byte(len(operand.Shape)))
		for axis, size := range operand.Shape {
			key = binary.AppendUvarint(binary.AppendUvarint(key, uint64(size)), uint64(operand.Strides[axis]))
		}
	}
	return string(key)
}

// Estimate is a rough time for an instruction on one core: a call, its
// arithmetic and its memory traffic.
func Estimate(in *program.Instr) float64 {
	const call, perFlop, perByte = 2e-7, 1 / 80e9, 1 / 20e9
	if in.Op == program.Start || in.Op == program.Wait {
		return 0
	}
	return call + perFlop*flops(in) + perByte*float64(traffic(in))
}

// ByRows reports whether an instruction touches only some rows of a table, whose number its shapes do not show.
func ByRows(in *program.Instr) bool {
	return in.Op == program.Table || in.Op == program.Update && len(in.In) > 2
}

// traffic returns the bytes that an instruction reads and writes.
func traffic(in *program.Instr) (bytes int) {
	size := func(operand program.Operand) int {
		return min(operand.Count(), operand.Span()) * operand.DType().Size()
	}
	switch {
	case in.Op == program.Gather:
		return 2 * size(in.Out[0])
	case in.Op == program.Table && (in.Stage == program.TableAdd || in.Stage == program.TableCollect):
		return size(in.In[0])
	case ByRows(in): // little, and real steps correct it
		return 0
	}
	for operand := range in.Operands() {
		bytes += size(*operand)
	}
	return bytes
}

func flops(in *program.Instr) float64 {
	product := func(result program.Operand, depth int) float64 { return 2 * float64(result.Count()) * float64(depth) }
	perFilter := func(filter program.Operand) int { return filter.Count() / filter.Shape[0] }
	switch in.Op {
	case program.Map:
		return product(in.Out[0], 2*len(in.Expr.Terms))
	case program.MatMul:
		return product(in.Out[0], in.In[0].Shape[len(in.In[0].Shape)-1])
	case program.Conv, program.Depthwise:
		return product(in.Out[0], perFilter(in.In[1]))
	case program.ConvImageGrad, program.DepthwiseImageGrad:
		return product(in.In[0], perFilter(in.In[1]))
	case program.ConvFilterGrad, program.DepthwiseFilterGrad:
		return product(in.In[1], perFilter(in.Out[0]))
	case program.Attention:
		return 2 * seen(in) * product(in.In[0], in.In[1].Shape[2])
	case program.AttentionGrad:
		return 5 * seen(in) * product(in.In[0], in.In[1].Shape[2])
	}
	return 0
}

// seen returns the share of the keys that a query of an attention looks at.
func seen(in *program.Instr) float64 {
	if in.Attention.Causal {
		return 0.5
	}
	return 1
}
