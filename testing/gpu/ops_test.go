//go:build gpu

package gpu

import (
	"math"
	"slices"
	"testing"

	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// matrices returns a batch of matrices whose rows, or else columns, are contiguous.
func (b *bench) matrices(batch []int, rows, columns int, output bool) program.Operand {
	strides := []int{columns + b.IntN(2), 1}
	switch choice := b.IntN(8); {
	case output:
	case choice < 3:
		strides = []int{1, rows + b.IntN(2)}
	case choice == 3 && len(batch) < 2:
		strides = []int{b.IntN(2), 1} // repeated or overlapping, which cuBLAS refuses
	}
	stride, outer := rows*strides[0]+columns*strides[1], make([]int, len(batch))
	for _, axis := range b.Perm(len(batch)) {
		if output || b.IntN(4) > 0 {
			outer[axis] = stride
			stride *= batch[axis]
		}
	}
	return b.strided(append(slices.Clone(batch), rows, columns), append(outer, strides...))
}

func TestMatMul(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		size := func() int { return []int{1, 2, 7, 33, 70}[b.IntN(5)] }
		for i := range 120 {
			batch, m, n, k := [][]int{{}, {}, {3}, {1}, {2, 3}, {2, 3, 2}}[i%6], size(), size(), size()
			step, mode := b.anyMode()
			instr := &program.Instr{Op: program.MatMul, In: operands(b.matrices(batch, m, k, false), b.matrices(batch, k, n, false))}
			if len(batch) < 2 && i%4 == 0 {
				instr.In, mode = append(instr.In, b.dense(n)), program.Overwrite
			}
			instr.ReLU = len(batch) == 0 && i%5 == 0
			if instr.ReLU {
				mode = program.Overwrite
			}
			instr.Out = operands(b.inMode(b.matrices(batch, m, n, true), mode, step))
			b.check(instr, step, k)
		}
	})
}

// Multiples of 1/64 are exact in bfloat16, so rounding them changes no product.
func TestMatMulOnTheTensorCores(t *testing.T) {
	for _, precision := range []device.Precision{device.TF32, device.BF16} {
		inBothTypesAt(t, precision, func(b *bench) {
			size := func() int { return []int{64, 67, 90}[b.IntN(3)] }
			for i := range 24 {
				batch, m, n, k := [][]int{{}, {3}, {2, 2}}[i%3], size(), size(), size()
				step, mode := b.anyMode()
				in := operands(b.matrices(batch, m, k, false), b.matrices(batch, k, n, false))
				for _, o := range in {
					for j := range o.Buffer.Len {
						b.dtype.Set(b.contents[o.Buffer], j, float64(b.IntN(129)-64)/64)
					}
				}
				b.check(&program.Instr{Op: program.MatMul, In: in, Out: operands(b.inMode(b.matrices(batch, m, n, true), mode, step))}, step, k)
			}
		})
	}
}

// window returns a random geometry and the shapes of an image and its result,
// in which every window holds an element.
func (b *bench) window(dilation, filters int) (w prim.Window, image, result []int) {
	image = []int{1 + b.IntN(3), 0, 0, 1 + b.IntN(4)}
	result = []int{image[0], 0, 0, filters}
	for i := range 2 {
		w.Size[i], w.Stride[i], w.Dilation[i] = 1+b.IntN(3), 1+b.IntN(3), 1+b.IntN(dilation)
		w.Pad[i], image[1+i] = b.IntN(w.Size[i]), 5+b.IntN(5)
		result[1+i] = (image[1+i]+w.Pad[i]-1)/w.Stride[i] + 1 - b.IntN(2)
	}
	return w, image, result
}

func (b *bench) checkConvolutions(w prim.Window, image, result []int) {
	b.Helper()
	filter := []int{result[3], image[3], w.Size[0], w.Size[1]}
	forward := &program.Instr{Op: program.Conv, Window: w, ReLU: b.IntN(2) == 0, In: operands(b.dense(image...), b.dense(filter...)), Out: operands(b.dense(result...))}
	if b.IntN(2) == 0 {
		forward.In = append(forward.In, b.dense(result[3]))
	}
	step, mode := b.anyMode()
	b.check(forward, step, prim.Count(filter[1:]))
	b.check(&program.Instr{Op: program.ConvImageGrad, Window: w, In: operands(b.dense(result...), b.dense(filter...)), Out: operands(b.dense(image...))}, step, prim.Count(filter))
	b.check(&program.Instr{
		Op: program.ConvFilterGrad, Window: w, In: operands(b.dense(image...), b.dense(result...)), Out: operands(b.inMode(b.dense(filter...), mode, step)),
	}, step, prim.Count(result[:3]))
}

func TestConvolution(t *testing.T) {
	one := [2]int{1, 1}
	inBothTypes(t, func(b *bench) {
		for range 25 {
			b.checkConvolutions(b.window(2, 1+b.IntN(4)))
		}
		b.checkConvolutions(prim.Window{Size: one, Stride: one, Dilation: one}, []int{2, 4, 5, 3}, []int{2, 4, 5, 6})
		if b.dtype == prim.Float64 {
			// The patches take 70 MB, so two images go first and one after.
			b.checkConvolutions(prim.Window{Size: [2]int{5, 5}, Stride: one, Dilation: one, Pad: [2]int{2, 2}}, []int{3, 60, 61, 32}, []int{3, 60, 61, 2})
		}
	})
}

func TestDepthwiseConvolution(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for range 25 {
			w, image, result := b.window(2, 0)
			result[3] = image[3]
			filter := []int{image[3], 1, w.Size[0], w.Size[1]}
			step, mode := b.anyMode()
			check := func(op program.Op, terms int, out program.Operand, in ...program.Operand) {
				b.Helper()
				b.check(&program.Instr{Op: op, Window: w, In: in, Out: operands(out)}, step, terms)
			}
			check(program.Depthwise, 9, b.dense(result...), b.dense(image...), b.dense(filter...))
			check(program.DepthwiseImageGrad, 9, b.dense(image...), b.dense(result...), b.dense(filter...))
			check(program.DepthwiseFilterGrad, prim.Count(result[:3]), b.inMode(b.dense(filter...), mode, step), b.dense(image...), b.dense(result...))
		}
	})
}

func TestCountingAndIndicesAsFloats(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		b.check(&program.Instr{Op: program.Iota, Out: operands(b.dense(700))}, &program.Step{}, 0)
		rows := vectorOf(b, prim.Int64, make([]int64, 4))
		counted := b.run(b.gpu, &program.Instr{Op: program.Iota, Out: operands(rows)}, &program.Step{})
		if got := prim.As[int64](counted[rows.Buffer]); !slices.Equal(got, []int64{0, 1, 2, 3}) {
			b.Errorf("counting in integers gave %v", got)
		}
		indices := vectorOf(b, prim.Int64, []int64{0, -100, 7, 1<<24 + 1, 1<<40 + 3})
		b.check(&program.Instr{Op: program.Convert, In: operands(indices), Out: operands(b.dense(5))}, &program.Step{}, 0)
	})
}

func TestNonZero(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for _, c := range [][2]int{{1, 1}, {300, 1}, {257, 3}, {1000, 1 << 40}, {140_000, 50}} {
			length, oneIn := c[0], c[1]
			var want []int64
			in := b.fill(b.dense(length), func(i int) float64 {
				if b.IntN(oneIn) > 0 {
					return 0
				}
				want = append(want, int64(i))
				return 2
			})
			want = append(want, -1)[:min(len(want)+1, length)]
			list := vectorOf(b, prim.Int64, make([]int64, length))
			for _, d := range []device.Device{b.gpu, b.cpu} {
				got := prim.As[int64](b.run(d, &program.Instr{Op: program.NonZero, In: operands(in), Out: operands(list)}, &program.Step{})[list.Buffer])
				if !slices.Equal(got[:len(want)], want) {
					b.Errorf("the %s's list of %v is wrong", d.Traits().Name, c)
				}
			}
		}
	})
}

func TestPooling(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for range 30 {
			w, image, result := b.window(1, 0)
			result[3] = image[3]
			// Few distinct values make ties, and all lose to padding that counts as 0.
			tied := func() program.Operand {
				return b.fill(b.dense(image...), func(int) float64 { return []float64{-1, -2, -3, math.Inf(-1)}[b.IntN(4)] })
			}
			check := func(op program.Op, out []int, in ...program.Operand) {
				b.Helper()
				b.check(&program.Instr{Op: op, Window: w, In: in, Out: operands(b.dense(out...))}, &program.Step{}, 9)
			}
			holed := tied()
			b.dtype.Set(b.contents[holed.Buffer], holed.Offset+b.IntN(holed.Count()), math.NaN())
			check(program.MaxPool, result, holed)
			check(program.MaxPoolGrad, image, tied(), b.dense(result...))
			check(program.AvgPool, result, b.dense(image...))
			check(program.AvgPoolGrad, image, b.dense(result...))
		}
	})
}

func TestGatherAndScatter(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for _, c := range [][4]int{{1, 1, 1, 1}, {1, 50, 200, 16}, {3, 7, 17, 1}, {2, 5, 3, 300}, {1, 700, 40, 400}} {
			outer, rows, picks, width := c[0], c[1], c[2], c[3]
			indices := make([]int64, picks)
			for i := range indices {
				indices[i] = b.Int64N(int64(rows))
			}
			b.check(&program.Instr{
				Op: program.Gather, In: operands(b.dense(outer, rows, width), vectorOf(b, prim.Int64, indices)), Out: operands(b.dense(outer, picks, width)),
			}, &program.Step{}, 1)

			step, mode := b.anyMode()
			out := b.inMode(b.dense(outer, rows, width), mode, step)
			instr := &program.Instr{Op: program.ScatterAdd, In: operands(b.dense(outer, picks, width), vectorOf(b, prim.Int64, indices)), Out: operands(out)}
			if !slices.Equal(b.run(b.gpu, instr, step)[out.Buffer], b.run(b.cpu, instr, step)[out.Buffer]) {
				b.Errorf("scattering %v does not give the bits of adding in order", c)
			}
		}
	})
}

func TestRandom(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for _, distribution := range []prim.Distribution{prim.Uniform, prim.Normal} {
			b.check(&program.Instr{Op: program.Random, Distribution: distribution, Stream: 7, Out: operands(b.dense(30, 100))}, &program.Step{Seed: b.Uint64()}, 1)
		}
	})
}

func TestConvertEveryHalfAndEveryTie(t *testing.T) {
	widen := map[prim.DType]func(uint16) float32{
		prim.Float16:  func(bits uint16) float32 { return float16.Frombits(bits).Float32() },
		prim.BFloat16: func(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) },
	}
	nearest := map[prim.DType]func(float32) uint16{
		prim.Float16: func(x float32) uint16 { return float16.Fromfloat32(x).Bits() }, prim.BFloat16: nearestBFloat,
	}
	inBothTypes(t, func(b *bench) {
		for half, value := range widen {
			all := make([]uint16, 1<<16)
			floats := []float32{65519.9, 65520, 1e9, math.MaxFloat32, 1e-40, math.Float32frombits(0x7f800001), math.Float32frombits(0xffffffff)}
			for i := range all {
				all[i] = uint16(i)
				tie := float32((float64(value(uint16(i))) + float64(value(uint16(i+1)))) / 2)
				floats = append(floats, value(uint16(i)), tie, math.Nextafter32(tie, 0), math.Nextafter32(tie, 2*tie))
			}
			same := func(got, want float64) bool {
				return math.Float64bits(got) == math.Float64bits(want) || math.IsNaN(got) && math.IsNaN(want)
			}

			wide := b.dense(len(all))
			after := b.run(b.gpu, &program.Instr{Op: program.Convert, In: operands(vectorOf(b, half, all)), Out: operands(wide)}, &program.Step{})
			for i, bits := range all {
				if got := b.dtype.Get(after[wide.Buffer], wide.Offset+i); !same(got, float64(value(bits))) {
					b.Fatalf("%v %#x became %v", half, bits, got)
				}
			}

			narrow := vectorOf(b, half, make([]uint16, len(floats)))
			instr := &program.Instr{Op: program.Convert, In: operands(b.fill(b.dense(len(floats)), func(i int) float64 { return float64(floats[i]) })), Out: operands(narrow)}
			for i, got := range prim.As[uint16](b.run(b.gpu, instr, &program.Step{})[narrow.Buffer]) {
				if want := nearest[half](floats[i]); !same(float64(value(got)), float64(value(want))) {
					b.Fatalf("%v became %v %#x, want %#x", floats[i], half, got, want)
				}
			}
		}
	})
}

func nearestBFloat(x float32) uint16 {
	if math.IsNaN(float64(x)) {
		return 0x7fc0
	}
	return uint16(math.RoundToEven(float64(math.Float32bits(x)) / (1 << 16)))
}
