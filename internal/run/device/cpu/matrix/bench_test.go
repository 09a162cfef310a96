package matrix

import (
	"flag"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

var (
	benchThreads = flag.Int("threads", 1, "threads that the benchmarks use")
	benchDouble  = flag.Bool("float64", false, "benchmark float64")
	benchCold    = flag.Int("cold", 64, "MiB of copies that a cold operand goes through")
	benchZeros   = flag.Float64("zeros", 0, "share of a product's left operand that is zero")
)

// measure reports the median and the best rate of single launches. The operand
// numbered cold moves through many copies, as if other layers ran in between.
func measure(b *testing.B, p *problem, multiplyAdds, cold int) {
	pool, dtype := workers.New(*benchThreads), prim.Float32
	defer pool.Close()
	if *benchDouble {
		dtype = prim.Float64
	}
	kernel, args := p.compile(b, dtype, pool, isa.Active())
	stride, copies := 0, 1
	for i, arg := range args {
		memory := arg.Block.Host[arg.Offset:]
		size, count := prim.RoundUp(len(memory), cacheLine), 1
		if i == cold {
			count = max(*benchCold<<20/size, 1)
			stride, copies = size, count
		}
		*arg = device.Arg{Block: &device.Block{Host: fenced(b, size*count)}}
		for offset := 0; offset < size*count; offset += size {
			copy(arg.Block.Host[offset:], memory)
		}
	}
	var seconds []float64
	step := &program.Step{}
	for b.Loop() {
		args[cold].Offset = len(seconds) % copies * stride
		start := time.Now()
		kernel.Launch(step)
		seconds = append(seconds, time.Since(start).Seconds())
	}
	slices.Sort(seconds)
	median := seconds[len(seconds)/2]
	b.ReportMetric(math.Round(median*1e9), "ns/op")
	if multiplyAdds > 0 {
		b.ReportMetric(2e-9*float64(multiplyAdds)/median, "GFLOP/s")
		b.ReportMetric(2e-9*float64(multiplyAdds)/seconds[0], "best-GFLOP/s")
	}
}

// BenchmarkMatMul times the products of dense layers, named batch×inputs×outputs,
// with cold weights or weight gradients. bench/matmul.py is its twin.
func BenchmarkMatMul(b *testing.B) {
	layers := [][3]int{
		{128, 784, 1024}, {128, 1024, 1024}, {128, 1024, 10}, {1024, 256, 256}, {1024, 256, 768}, {1024, 256, 1024},
		{1024, 1024, 256}, {64, 3136, 256}, {32, 384, 1024}, {1, 1024, 1024}, {8, 1024, 1024}, {512, 2048, 2048}, {100, 300, 500},
	}
	for _, layer := range layers {
		m, k, n := layer[0], layer[1], layer[2]
		for _, form := range []string{"XW", "dYWt", "XtdY", "XtdY+"} {
			b.Run(fmt.Sprintf("%dx%dx%d/%s", m, k, n, form), func(b *testing.B) {
				d := newDice(0)
				transposed := func(rows, cols int) tensor { return d.strided([]int{rows, cols}, []int{1, rows}) }
				p, cold := &problem{instr: program.Instr{Op: program.MatMul}}, 1
				switch form {
				case "XW":
					p.in, p.out = []tensor{d.contiguous(m, k), d.contiguous(k, n)}, []tensor{d.contiguous(m, n)}
				case "dYWt":
					p.in, p.out = []tensor{d.contiguous(m, n), transposed(n, k)}, []tensor{d.contiguous(m, k)}
				default:
					p.in, p.out, cold = []tensor{transposed(k, m), d.contiguous(m, n)}, []tensor{d.contiguous(k, n)}, 2
				}
				if form == "XtdY+" {
					p.mode = program.Add
				}
				for i := range p.in[0].values {
					if d.Float64() < *benchZeros {
						p.in[0].values[i] = 0
					}
				}
				measure(b, p, m*k*n, cold)
			})
		}
	}
}

// BenchmarkConv counts the arithmetic of the direct form, whichever runs.
func BenchmarkConv(b *testing.B) {
	halving := same3x3(64, 32, 16, 32)
	halving.window.Stride, halving.out = [2]int{2, 2}, [2]int{16, 16}
	for _, g := range []geometry{
		same3x3(64, 28, 1, 32), same3x3(64, 14, 32, 64), same3x3(64, 32, 3, 16), same3x3(64, 32, 16, 16),
		halving, same3x3(32, 28, 32, 32), same3x3(64, 8, 64, 64), same3x3(16, 14, 128, 128), same3x3(16, 7, 256, 256), same3x3(2, 150, 24, 40),
	} {
		for _, op := range convolutions {
			b.Run(fmt.Sprintf("%dx%dx%d-%dx%d/%v", g.images, g.in[0], g.channels, g.out[0], g.filters, op), func(b *testing.B) {
				measure(b, newDice(0).conv(op, g), g.images*g.out[0]*g.out[1]*9*g.channels*g.filters, 0)
			})
		}
	}
}

func BenchmarkPooling(b *testing.B) {
	g := same3x3(64, 28, 32, 0)
	g.window.Size, g.window.Stride, g.window.Pad, g.out = [2]int{2, 2}, [2]int{2, 2}, [2]int{}, [2]int{14, 14}
	for _, op := range poolings {
		b.Run(op.String(), func(b *testing.B) { measure(b, newDice(0).pooling(op, g), 0, 0) })
	}
}

// BenchmarkAttention counts the arithmetic of full products, masked or not.
func BenchmarkAttention(b *testing.B) {
	const batch, heads, length, depth = 8, 4, 128, 64
	for i, op := range attentions {
		for j, mask := range []masking{causal, nil} {
			b.Run(fmt.Sprintf("%v/%s", op, []string{"causal", "full"}[j]), func(b *testing.B) {
				p := newDice(0).attention(op, headShape{batch, heads, length, length, depth, depth}, mask)
				for _, t := range slices.Concat(p.in, p.out) {
					if t.shape[3] == depth {
						copy(t.strides, []int{length * 3 * heads * depth, depth, 3 * heads * depth, 1})
					}
				}
				if mask != nil {
					copy(p.in[3].strides, []int{0, 0, length, 1})
				}
				measure(b, p, (2+3*i)*batch*heads*length*length*depth, len(p.in))
			})
		}
	}
}
