package vec

import (
	"hash/crc32"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
)

// These tests compare checksums with those of AVX-512, so that a run on one
// architecture holds it to the bits of the other.

type task func()

func (do task) Do(_, _ int) { do() }

// inPool runs do in the floating-point mode of kernels.
func inPool(do func()) {
	pool := workers.New(1)
	defer pool.Close()
	pool.Run(1, task(do))
}

// awkward draws ordinary numbers, zeros, denormals, and numbers whose products
// and quotients are within a few places of the least normal number. It rounds
// nothing that could be fused or flushed.
func awkward[T Float](random *rand.Rand, n int) []T {
	least := math.Float64frombits(1 << 52)
	if sizeOf[T]() == 4 {
		least = 0x1p-126
	}
	values := make([]T, n)
	for i := range values {
		x := float64(random.Int64N(1<<53)) / (1 << 52)
		if random.IntN(2) == 0 {
			x = 1 + float64(float64(random.IntN(7)-3)*epsilon[T]())
		}
		scales := [...]float64{1, 1, 1, 0.5, 0, least / 2, least, 2 * least, math.Sqrt(least)}
		values[i] = T(x * scales[random.IntN(len(scales))] * float64(1-2*random.IntN(2)))
	}
	return values
}

type checksum uint32

func add[T Float](sum *checksum, values []T) {
	for _, x := range values {
		if math.IsNaN(float64(x)) {
			x = guard
		}
		*sum = checksum(crc32.Update(uint32(*sum), crc32.IEEETable, prim.Bytes([]T{x})))
	}
}

func requireChecksum[T Float](t *testing.T, got, single, double checksum) {
	t.Helper()
	want := single
	if sizeOf[T]() == 8 {
		want = double
	}
	if got != want {
		t.Errorf("the checksum is %#08x, want %#08x", got, want)
	}
}

func TestUpdatesAreReproducible(t *testing.T) {
	everywhere(t, testReproducibleUpdates[float32], testReproducibleUpdates[float64])
}

func testReproducibleUpdates[T Float](t *testing.T, level isa.Level) {
	const n = 3003
	var sum checksum
	random, nearOne := newRandom(), 1-epsilon[T]()
	for _, rule := range append([]prim.Rule{
		{LearningRate: nearOne, WeightDecay: 0.5, Momentum: nearOne, Nesterov: true},
		{LearningRate: 0.5, WeightDecay: 2 * epsilon[T](), Decoupled: true},
		{Method: prim.Adam, LearningRate: 0.003, WeightDecay: 0.7, Beta1: 0.5, Beta2: nearOne, Epsilon: 1, Step: 3, Decoupled: true},
	}, rules...) {
		for _, scale := range []T{1, T(nearOne), 0.3} {
			w, m, v := awkward[T](random, n), awkward[T](random, n), awkward[T](random, n)
			for i, x := range v {
				v[i] = T(math.Abs(float64(x)))
			}
			for range 2 {
				g := awkward[T](random, n)
				inPool(func() { For[T](level).Update(&rule, scale, w, g, m, v, false) })
				add(&sum, w)
				add(&sum, m)
				add(&sum, v)
			}
		}
	}
	requireChecksum[T](t, sum, 0x2e5c4e8e, 0x8aaef2c9)
}

func TestReproducibleKernels(t *testing.T) {
	everywhere(t, testReproducibleKernels[float32], testReproducibleKernels[float64])
}

func testReproducibleKernels[T Float](t *testing.T, level isa.Level) {
	const rows = 5
	set, random := Reproducible(dtypeOf[T](), level), newRandom()
	var sum checksum
	for _, op := range []Op{
		Op(prim.Add), Op(prim.Sub), Op(prim.Mul), Op(prim.Div), Op(prim.Sqrt),
		MulAdd, MulSub, NegMulAdd, AddMul, SubMul, MulMul, RowSum, RowDot,
	} {
		for _, form := range forms(op) {
			for _, cols := range []int{1, 7, 64, 109, 256} {
				a, b, c := awkward[T](random, rows*cols), awkward[T](random, rows*cols), awkward[T](random, rows*cols)
				dst := make([]T, rows*cols)
				inPool(func() {
					set.Kernel(op, form)(tileOf(dst, cols), tileOf(a, cols), tileOf(b, cols), tileOf(c, cols), rows, cols)
				})
				add(&sum, dst)
			}
		}
	}
	requireChecksum[T](t, sum, 0xba12ce7f, 0xa496a609)
}

// Collectives run outside the pool, where denormals are kept.
func TestCollectiveSumsAreReproducible(t *testing.T) {
	everywhere(t, testReproducibleSums[float32], testReproducibleSums[float64])
}

func testReproducibleSums[T Float](t *testing.T, level isa.Level) {
	const n = 1003
	var sum checksum
	random, dst, srcs := newRandom(), make([]T, n), [][]T{}
	for range 5 {
		srcs = append(srcs, awkward[T](random, n))
		For[T](level).SumInOrder(dst, srcs, 1/T(len(srcs)))
		add(&sum, dst)
	}
	requireChecksum[T](t, sum, 0x4f8624d4, 0xdbf75210)
}

func TestBlockNorms(t *testing.T) { everywhere(t, testBlockNorms[float32], testBlockNorms[float64]) }

func testBlockNorms[T Float](t *testing.T, level isa.Level) {
	const blocks = stretch/normBlock + 3
	random := newRandom()
	src, got, portable := guarded[T](t, random, blocks*normBlock), guarded[T](t, random, blocks), make([]T, blocks)
	src[normBlock+5], src[3*normBlock-1] = T(math.NaN()), T(math.Inf(-1))
	For[T](level).BlockNorms(got, src)
	For[T](isa.Portable).BlockNorms(portable, src)
	for i := range got {
		squares := 0.0
		for _, x := range src[i*normBlock:][:normBlock] {
			squares += float64(x) * float64(x)
		}
		if want := math.Sqrt(squares); !near(got[i], want, 8*epsilon[T]()*want) || !same(got[i], portable[i]) {
			t.Fatalf("block %d has the norm %v, and %v on the portable path; want %v", i, got[i], portable[i], want)
		}
	}
}
