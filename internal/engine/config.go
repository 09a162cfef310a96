package engine

import (
	"cmp"
	"fmt"
	"os"
	"runtime"

	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/kernels/cores"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
)

// Config is what package ddp's options add up to.
type Config struct {
	PlanConfig
	Model importer.Config
	Group *allreduce.Group
	// Solver is what the user gave for the plan, and Optimizer its inside.
	Solver    gorgonia.Solver
	Optimizer state.Optimizer
	Seed      uint64
	Threads   int
	CUDA      bool
	Logger    zerolog.Logger
	TracePath string
	// NonFinite makes the error that users see for a bad gradient.
	NonFinite func(rank int, param string) error

	err error
}

// NewConfig returns the defaults for training params.
func NewConfig(params gorgonia.Nodes) *Config {
	c := &Config{PlanConfig: defaultPlanConfig()}
	c.Model.Params = params
	c.Logger, _ = environ.Logger(os.Getenv) // joining a group reports a malformed level
	return c
}

// Require keeps the first complaint, which building a machine returns.
func (c *Config) Require(holds bool, format string, args ...any) {
	if !holds && c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

func (c *Config) openDevice(localRank, localRanks int) (device.Device, error) {
	if c.CUDA {
		return cuda.Open(localRank, localRanks)
	}
	if err := isa.Check(); err != nil {
		return nil, err
	}
	return cpu.New(cmp.Or(c.Threads, max(1, min(runtime.NumCPU(), cores.ForKernels())/localRanks))), nil
}
