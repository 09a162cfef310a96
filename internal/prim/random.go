package prim

import "math"

// Distribution names what a random op draws from.
type Distribution uint8

// Uniform is over [0, 1); Normal has mean 0 and deviation 1.
const (
	Uniform Distribution = iota
	Normal
)

// Bits returns output i of the SplitMix64 generator that starts at key. Any
// element can be drawn on its own, so threads and devices change nothing.
func Bits(key, i uint64) uint64 {
	z := Mix(key + (i+1)*Golden)
	return z ^ z>>31
}

// Golden is the step from one state of the generator to the next.
const Golden = 0x9E3779B97F4A7C15

// Mix scrambles a state.
func Mix(z uint64) uint64 {
	z = (z ^ z>>30) * 0xBF58476D1CE4E5B9
	return (z ^ z>>27) * 0x94D049BB133111EB
}

// Draw defines element i of a random tensor. Uniform draws have 24 bits, so
// that they are the same, and below 1, in both float types.
func (d Distribution) Draw(key, i uint64) float64 {
	bits := Bits(key, i)
	if d == Uniform {
		return float64(bits>>40) / (1 << 24)
	}
	radius := math.Sqrt(-2 * math.Log((float64(bits>>32)+1)/(1<<32)))
	return radius * math.Cos(2*math.Pi*float64(uint32(bits))/(1<<32))
}
