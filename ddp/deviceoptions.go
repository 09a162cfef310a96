package ddp

import "github.com/lockstep/lockstep/internal/engine"

// Device is a kind of hardware.
type Device string

// CUDA needs the build tag gpu; each rank takes the GPU of its local rank.
const (
	CPU  Device = "cpu"
	CUDA Device = "cuda"
)

// WithDevice chooses the hardware; the default is CPU.
func WithDevice(device Device) Option {
	return Option{func(c *engine.Config) {
		c.Require(device == CPU || device == CUDA, "WithDevice: %q is not cpu or cuda", device)
		c.CUDA = device == CUDA
	}}
}
