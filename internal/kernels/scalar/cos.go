package scalar

import "math"

// The method and its numbers are those of Stephen Moshier's Cephes library.
var (
	// quarterPi is π/4 in parts whose products with a small integer are exact.
	quarterPi = [...]float64{7.85398125648498535156e-1, 3.77489470793079817668e-8, 2.69515142907905952645e-15}
	// The series of sine and cosine beyond r and 1 - r²/2, highest power first.
	sinTail = [...]float64{
		1.58962301576546568060e-10, -2.50507477628578072866e-8, 2.75573136213857245213e-6,
		-1.98412698295895385996e-4, 8.33333333332211858878e-3, -1.66666666666666307295e-1,
	}
	cosTail = [...]float64{
		-1.13585365213876817300e-11, 2.08757008419747316778e-9, -2.75573141792967388112e-7,
		2.48015872888517045348e-5, -1.38888888888730564116e-3, 4.16666666666665929218e-2,
	}
)

// Cos returns the cosine of an angle of at most 2²⁹ radians, with the bits that
// math.Cos gives where nothing is fused.
func Cos(angle float64) float64 {
	r := math.Abs(angle)
	quadrant := (int(r*(4/math.Pi)) + 1) / 2
	for _, part := range quarterPi {
		r -= float64(float64(2*quadrant) * part)
	}
	square := float64(r * r)
	y := 1 - float64(square/2) + float64(square*square*horner(cosTail, square))
	if quadrant%2 == 1 {
		y = -(r + float64(r*square*horner(sinTail, square)))
	}
	if quadrant%4 >= 2 {
		return -y
	}
	return y
}

func horner(coefficients [6]float64, x float64) (sum float64) {
	for _, c := range coefficients {
		sum = float64(sum*x) + c
	}
	return sum
}
