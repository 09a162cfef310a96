package ddp

import (
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Precision is how exactly a GPU multiplies float32 matrices.
type Precision string

// TF32 keeps 10 bits of an operand's mantissa, and BF16 keeps 7.
const (
	FullPrecision Precision = "float32"
	TF32          Precision = "tf32"
	BF16          Precision = "bfloat16"
)

var precisions = map[Precision]device.Precision{FullPrecision: device.FullPrecision, TF32: device.TF32, BF16: device.BF16}

// WithPrecision lets the float32 matrix products, convolutions and attention of
// a CUDA machine run on the tensor cores, with their operands rounded. Weights,
// sums and all other ops stay float32. The default is FullPrecision. The option
// changes nothing on the CPU, in float64, or on a GPU older than Ampere.
func WithPrecision(precision Precision) Option {
	return Option{func(c *engine.Config) {
		rounding, known := precisions[precision]
		c.Require(known, "WithPrecision: %q is not float32, tf32 or bfloat16", precision)
		c.Precision = rounding
	}}
}
