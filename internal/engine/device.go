package engine

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
)

// DeviceConfig holds the options that choose the hardware.
type DeviceConfig struct {
	CUDA      bool
	Precision device.Precision
}

// fact states the settings that ranks must share.
func (c *DeviceConfig) fact() string {
	if c.CUDA {
		return fmt.Sprintf("the device cuda, with %v products", c.Precision)
	}
	return "the device cpu"
}

func (c *Config) openDevice(localRank, localRanks int) (device.Device, error) {
	if c.CUDA {
		return cuda.Open(localRank, localRanks, c.Precision)
	}
	if err := isa.Check(); err != nil {
		return nil, err
	}
	return cpu.New(c.threadCount()), nil
}
