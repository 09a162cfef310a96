// Package cost says how long instructions and collectives take, in seconds.
package cost

import (
	"encoding/binary"
	"fmt"

	"github.com/lockstep/lockstep/internal/program"
)

// Link is the cost of all-reducing among one scope's ranks.
type Link struct {
	Latency, PerByte float64
	// Busy is the share of a collective's time that it takes from compute: near
	// 0 on a slow wire, and 1 for shared memory on a rank with no spare core.
	Busy float64
}

// Network returns the link of ranks that each have a port of the given speed.
// Each sends 2(W-1)/W of the data in two rounds, and 5% goes to packet headers.
func Network(ranks int, bitsPerSecond, latency float64) Link {
	if ranks == 1 {
		return Link{}
	}
	return Link{Latency: 2 * latency, PerByte: 2 * float64(ranks-1) / float64(ranks) * 8 / (0.95 * bitsPerSecond)}
}

// Time returns how long a collective on a vector of the given size takes.
func (l Link) Time(kind program.CollectiveKind, bytes int) float64 {
	seconds := l.Latency + l.PerByte*float64(bytes)
	if kind != program.AllReduce {
		return seconds / 2
	}
	return seconds
}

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
	if seconds, ok := m.Measured[Signature(in)]; ok {
		return seconds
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

// Bytes returns the size of a Start's vector.
func Bytes(start *program.Instr) int { return start.Out[0].Count() * start.Out[0].DType().Size() }

// Signature is the same for instructions that take the same time.
func Signature(in *program.Instr) string {
	key := []byte{byte(in.Op)}
	if in.Expr != nil {
		for _, term := range in.Expr.Terms {
			key = append(key, byte(term.Fn))
		}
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
	bytes := 0
	for operand := range in.Operands() {
		bytes += min(operand.Count(), operand.Span()) * operand.DType().Size()
	}
	return call + perFlop*flops(in) + perByte*float64(bytes)
}

func flops(in *program.Instr) float64 {
	product := func(result program.Operand, depth int) float64 { return 2 * float64(result.Count()) * float64(depth) }
	perFilter := func(filter program.Operand) int { return filter.Count() / filter.Shape[0] }
	switch in.Op {
	case program.Map:
		return product(in.Out[0], 2*len(in.Expr.Terms))
	case program.MatMul:
		return product(in.Out[0], in.In[0].Shape[len(in.In[0].Shape)-1])
	case program.Conv:
		return product(in.Out[0], perFilter(in.In[1]))
	case program.ConvImageGrad:
		return product(in.In[0], perFilter(in.In[1]))
	case program.ConvFilterGrad:
		return product(in.In[1], perFilter(in.Out[0]))
	case program.Attention:
		return 2 * product(in.In[0], in.In[1].Shape[2])
	case program.AttentionGrad:
		return 4 * product(in.In[0], in.In[1].Shape[2])
	}
	return 0
}
