package optimizer

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
)

// Schedule scales the learning rate: up in a line over Warmup steps, then down
// along half a cosine to the fraction Final after Total steps. Its zero value
// leaves the rate alone.
type Schedule struct {
	Warmup, Total int64
	Final         float64
}

func (s Schedule) factor(stepsDone int64) float64 {
	switch {
	case s.Total == 0:
		return 1
	case stepsDone < s.Warmup:
		return float64(stepsDone+1) / float64(s.Warmup)
	case stepsDone >= s.Total:
		return s.Final
	}
	angle := math.Pi * float64(stepsDone-s.Warmup) / float64(s.Total-s.Warmup)
	return s.Final + float64((1-s.Final)*(1+scalar.Cos(angle))/2)
}
