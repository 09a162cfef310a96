package vec

import (
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// approximate lists the functions that are not correctly rounded, with their
// greatest error in units in the last place.
var approximate = map[prim.Fn]float64{
	prim.Exp: 1.5, prim.Expm1: 2, prim.Log: 1.5, prim.Log1p: 2, prim.Tanh: 3, prim.Sigmoid: 3, prim.Softplus: 3,
	prim.GELU: 3, prim.GELUSlope: 3,
}

// ulps returns the error of a float32 result. Denormals may be flushed to zero.
func ulps(fn prim.Fn, x float64, got float32) float64 {
	want := fn.Eval(x, 0)
	if near(got, want, 0) || math.Abs(want) < 0x1p-126 && near(got, want, 0x1p-126) {
		return 0
	}
	// Below zero GELU and its slope are differences of larger terms, whose last place counts.
	terms := 0.0
	switch fn {
	case prim.GELU:
		terms = min(math.Abs(x), 1) / 2
	case prim.GELUSlope:
		terms = 0.5
	}
	_, exponent := math.Frexp(max(math.Abs(want), terms))
	return math.Abs(float64(got)-want) / math.Ldexp(1, exponent-24)
}

// acceptable is the reference for every Op but the reductions.
func acceptable[T Float](op Op, got, a, b, c T) bool {
	x, y, z := float64(a), float64(b), float64(c)
	contracted := func(x, z float64) bool {
		exact := math.FMA(x, y, z)
		return near(got, exact, math.Abs(exact)*epsilon[T]()) || same(got, T(T(x)*b)+T(z)) //nolint:unconvert // it stops Go from fusing
	}
	switch op {
	case Copy:
		return same(got, a)
	case MulAdd:
		return contracted(x, z)
	case MulSub:
		return contracted(x, -z)
	case NegMulAdd:
		return contracted(-x, z)
	case AddMul:
		return same(got, (a+b)*c)
	case SubMul:
		return same(got, (a-b)*c)
	case MulMul:
		return same(got, a*b*c)
	}
	want := prim.Fn(op).Eval(x, y)
	if limit, ok := approximate[prim.Fn(op)]; ok && sizeOf[T]() == 4 {
		return ulps(prim.Fn(op), x, float32(got)) <= limit
	}
	return same(got, T(want))
}

func forms(op Op) (all []Form) {
	for form := range Form(1)<<op.arity() - 1 {
		all = append(all, form)
	}
	if op == Copy {
		all = append(all, ScalarA)
	}
	return all
}

func TestElementwise(t *testing.T) { everywhere(t, testElementwise[float32], testElementwise[float64]) }

func testElementwise[T Float](t *testing.T, level isa.Level) {
	const rows = 3
	random := newRandom()
	for _, cols := range lengths {
		step := cols + 2
		var in [3][]T
		for i := range in {
			in[i] = sprinkle(random, guarded[T](t, random, rows*step))
		}
		dst := guarded[T](t, random, rows*step)
		for op := range RowSum {
			for _, form := range forms(op) {
				kernel := For[T](level).set.Kernel(op, form)
				copy(dst, in[0])
				first := in[0]
				if form&ScalarA == 0 && cols%2 == 0 {
					first = dst // in place
				}
				kernel(tileOf(dst, step), tileOf(first, step), tileOf(in[1], step), tileOf(in[2], step), rows, cols)
				for i, got := range dst {
					var x [3]T
					for operand := range x {
						x[operand] = in[operand][i-i%step*int(form>>operand&1)]
					}
					if i%step >= cols {
						if !same(got, in[0][i]) {
							t.Fatalf("op %d, form %03b, %d columns: the gap after a row was written", op, form, cols)
						}
						continue
					}
					var alone [1]T
					kernel(tileOf(alone[:], 0), tileOf(x[0:], 0), tileOf(x[1:], 0), tileOf(x[2:], 0), 1, 1)
					if !acceptable(op, got, x[0], x[1], x[2]) || !same(got, alone[0]) {
						t.Fatalf("op %d, form %03b, element %d of %d: %v gives %v, and %v alone", op, form, i%step, cols, x, got, alone)
					}
				}
			}
		}
	}
}

func TestEveryPairOfSpecialValues(t *testing.T) {
	everywhere(t, testSpecials[float32], testSpecials[float64])
}

func testSpecials[T Float](t *testing.T, level isa.Level) {
	var a, b []T
	for _, x := range specials {
		for _, y := range specials {
			a, b = append(a, T(x)), append(b, T(y))
		}
	}
	dst := make([]T, len(a))
	for fn := prim.Neg; fn < prim.FnCount; fn++ {
		For[T](level).set.Kernel(Op(fn), 0)(tileOf(dst, 0), tileOf(a, 0), tileOf(b, 0), Tile{}, 1, len(a))
		for i, got := range dst {
			if !acceptable(Op(fn), got, a[i], b[i], 0) {
				t.Errorf("%v(%v, %v) = %v", fn, a[i], b[i], got)
			}
		}
	}
}

func TestAccuracyOverAllOfFloat32(t *testing.T) {
	stride := 9973
	if testing.Short() {
		stride *= 31
	}
	var in []float32
	for bits := 0; bits < 1<<32; bits += stride {
		if x := math.Float32frombits(uint32(bits)); !(math.Abs(float64(x)) < 0x1p-126) {
			in = append(in, x)
		}
	}
	out := make([]float32, len(in))
	for fn, limit := range approximate {
		for _, level := range isa.Available() {
			SetFor(prim.Float32, level).Kernel(Op(fn), 0)(tileOf(out, 0), tileOf(in, 0), Tile{}, Tile{}, 1, len(in))
			for i, x := range in {
				if off := ulps(fn, float64(x), out[i]); !(off <= limit) {
					t.Errorf("%v: %v(%v) = %v, which is off by %.2f ulp", level, fn, x, out[i], off)
					break
				}
			}
		}
	}
}

func TestRowReductions(t *testing.T) {
	everywhere(t, testRowReductions[float32], testRowReductions[float64])
}

func testRowReductions[T Float](t *testing.T, level isa.Level) {
	const rows = 6
	random := newRandom()
	for _, cols := range lengths {
		step := cols + 1
		a, b, initial := guarded[T](t, random, rows*step), guarded[T](t, random, rows*step), guarded[T](t, random, rows)
		a[step+random.IntN(cols)], a[2*step+random.IntN(cols)], b[3*step] = T(math.NaN()), T(math.Inf(1)), T(math.Inf(-1))
		for i := range step {
			a[3*step+i] = -1 - a[3*step+i]*a[3*step+i]
		}
		initial[3] = -100
		for op := RowSum; op < opCount; op++ {
			for _, form := range forms(op) {
				dst := guarded[T](t, random, rows)
				For[T](level).set.Kernel(op, form)(tileOf(dst, 1), tileOf(a, step), tileOf(b, step), tileOf(initial, 1), rows, cols)
				for row, got := range dst {
					want := float64(initial[row])
					magnitude := math.Abs(want)
					for col := range cols {
						x := float64(a[row*step+col*int(^form&1)])
						switch op {
						case RowMax:
							want, magnitude = max(want, x), 0
							continue
						case RowDot:
							x *= float64(b[row*step+col*int(^form>>1&1)])
						}
						want, magnitude = want+x, magnitude+math.Abs(x)
					}
					if !near(got, want, 16*epsilon[T]()*magnitude) {
						t.Fatalf("op %d, form %02b, row %d of %d columns: got %v, want %v", op, form, row, cols, got, want)
					}
				}
			}
		}
	}
}

func TestMove(t *testing.T) { everywhere(t, testMove[float32], testMove[float64]) }

func testMove[T Float](t *testing.T, level isa.Level) {
	random := newRandom()
	view := func(values []T, steps [2]int) View {
		return View{unsafe.Pointer(&values[0]), steps[0] * sizeOf[T](), steps[1] * sizeOf[T]()}
	}
	for range 600 {
		rows, cols, add := lengths[random.IntN(13)], lengths[random.IntN(13)], random.IntN(3) == 0
		layouts := [][2]int{{cols, 1}, {cols + 1, 1}, {1, rows}, {1, rows + 3}, {2 * cols, 2}, {0, 0}, {0, 1}, {1, 0}, {3, 0}}
		to, from := layouts[random.IntN(5)], layouts[random.IntN(len(layouts))]
		dst := guarded[T](t, random, (rows-1)*to[0]+(cols-1)*to[1]+1)
		src := guarded[T](t, random, (rows-1)*from[0]+(cols-1)*from[1]+1)
		want := slices.Clone(dst)
		for row := range rows {
			for col := range cols {
				x := &want[row*to[0]+col*to[1]]
				if !add {
					*x = 0
				}
				*x += src[row*from[0]+col*from[1]]
			}
		}
		For[T](level).set.Move(view(dst, to), view(src, from), rows, cols, add)
		if !slices.Equal(dst, want) {
			t.Fatalf("%d×%d from steps %v to %v, adding %v: got %v, want %v", rows, cols, from, to, add, dst, want)
		}
	}
}
