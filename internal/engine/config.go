package engine

import (
	"fmt"
	"os"

	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/front/importer"
)

// Config is what package ddp's options add up to.
type Config struct {
	PlanConfig
	SolverConfig
	DeviceConfig
	Model importer.Config
	Group *allreduce.Group
	// Data names the inputs that are each rank's own, though they never change.
	Data gorgonia.Nodes
	// GraphOptions counts the options that were given for one graph, not the whole machine.
	GraphOptions int
	Seed         uint64
	Threads      int
	Logger       zerolog.Logger
	TracePath    string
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
