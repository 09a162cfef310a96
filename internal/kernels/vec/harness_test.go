package vec

import (
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
)

// everywhere runs the two instances of a generic test at every level.
func everywhere(t *testing.T, single, double func(*testing.T, isa.Level)) {
	for _, level := range isa.Available() {
		t.Run(level.String()+"/f32", func(t *testing.T) { single(t, level) })
		t.Run(level.String()+"/f64", func(t *testing.T) { double(t, level) })
	}
}

// lengths reach every loop and tail of every level.
var lengths = []int{1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 63, 64, 65, 81, 128, 223}

var specials = []float64{
	0, math.Copysign(0, -1), 1, -1, 0.5, -0.5, 2, 2.5, -3, 1e-20, -1e-20, 1e-37, 20, -20, 88.7, 88.8, -87, -104, -200,
	1e10, -1e10, 3e38, -3e38, math.Inf(1), math.Inf(-1), math.NaN(), -math.NaN(),
}

func newRandom() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

const (
	margin = 17
	guard  = 12345
)

// guarded returns misaligned normal draws between margins that must not change.
func guarded[T Float](t *testing.T, random *rand.Rand, n int) []T {
	t.Helper()
	before := margin + random.IntN(8)
	all := make([]T, before+n+margin)
	for i := range all {
		all[i] = guard
	}
	for i := range n {
		all[before+i] = T(random.NormFloat64())
	}
	t.Cleanup(func() {
		for i, x := range all {
			if (i < before || i >= before+n) && x != guard {
				t.Fatalf("element %d of a vector of %d was written", i-before, n)
			}
		}
	})
	return all[before : before+n : before+n]
}

func sprinkle[T Float](random *rand.Rand, values []T) []T {
	for i := range values {
		if random.IntN(3) == 0 {
			values[i] = T(specials[random.IntN(len(specials))])
		}
	}
	return values
}

func tileOf[T Float](values []T, step int) Tile {
	return Tile{unsafe.Pointer(&values[0]), step * sizeOf[T]()}
}

func epsilon[T Float]() float64 {
	if sizeOf[T]() == 4 {
		return 0x1p-23
	}
	return 0x1p-52
}

// same tells zeros apart, but not NaNs.
func same[T Float](a, b T) bool {
	return math.Float64bits(float64(a)) == math.Float64bits(float64(b)) || math.IsNaN(float64(a)) && math.IsNaN(float64(b))
}

// near allows an absolute error if want is finite.
func near[T Float](got T, want, tolerance float64) bool {
	return same(got, T(want)) || !math.IsInf(want, 0) && math.Abs(float64(got)-want) <= tolerance
}
