package scalar

import (
	"hash/crc32"
	"math"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
)

// rounded applies the package's rule to an exact number.
func rounded[T Float](exact *big.Float) T {
	precision := uint(53)
	if single[T]() {
		precision = 24
	}
	x := new(big.Float).SetPrec(precision).Set(exact)
	if new(big.Float).Abs(x).Cmp(wide(leastNormal[T]())) < 0 {
		return T(math.Copysign(0, float64(x.Sign())))
	}
	value, _ := x.Float64()
	return T(value)
}

func wide[T Float](x T) *big.Float { return big.NewFloat(float64(x)).SetPrec(2400) }

func TestAgainstExactArithmetic(t *testing.T) {
	t.Run("f32", func(t *testing.T) { testExact[float32](t, 0x1p-23) })
	t.Run("f64", func(t *testing.T) { testExact[float64](t, 0x1p-52) })
}

func testExact[T Float](t *testing.T, ulp T) {
	random := rand.New(rand.NewPCG(1, 2))
	nearOne := func() T { return 1 + T(random.IntN(9)-4)*ulp/2 }
	for round := range 6000 {
		a, b, c := T(random.NormFloat64()), T(random.NormFloat64()), T(random.NormFloat64())
		switch round % 3 {
		case 1: // results at the limit
			a, b, c = Flush(nearOne()*leastNormal[T]()*-4), nearOne()/4, T(2*random.IntN(2))*leastNormal[T]()
		case 2: // sums that are very nearly halfway
			a, b, c = nearOne(), nearOne()*ulp/2, nearOne()
		}
		product := wide(a).Mul(wide(a), wide(b))
		sum := wide(c).Add(product, wide(c))
		var row [3]T
		MulRow(row[:1], []T{a}, []T{b})
		MulAddRow(row[1:2], []T{a}, []T{b}, []T{c})
		DivRow(row[2:], []T{a}, []T{16 * b})
		for name, pair := range map[string][2]T{
			"Mul":       {Mul(a, b), rounded[T](product)},
			"MulAdd":    {MulAdd(a, b, c), rounded[T](sum)},
			"MulRow":    {row[0], Mul(a, b)},
			"MulAddRow": {row[1], MulAdd(a, b, c)},
			"DivRow":    {row[2], Div(a, 16*b)},
			"Div":       {Div(a, 16*b), rounded[T](wide(a).Quo(wide(a), wide(16*b)))},
		} {
			if math.Float64bits(float64(pair[0])) != math.Float64bits(float64(pair[1])) {
				t.Fatalf("%s of %x, %x, %x is %x, want %x", name, a, b, c, pair[0], pair[1])
			}
		}
	}
}

func TestCos(t *testing.T) {
	values := make([]float64, 5000)
	for i := range values {
		angle := float64(i-1000) / 400
		values[i] = Cos(angle)
		if math.Abs(values[i]-math.Cos(angle)) > 0x1p-52 {
			t.Fatalf("Cos(%v) = %v, want %v", angle, values[i], math.Cos(angle))
		}
	}
	// This is the checksum of math.Cos on amd64.
	if sum := crc32.ChecksumIEEE(prim.Bytes(values)); sum != 0xc0ba43fa {
		t.Errorf("the checksum of the cosines is %#x", sum)
	}
}
