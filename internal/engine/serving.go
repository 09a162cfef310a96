package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/engine/serve"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// Serving turns the options into those of a predictor.
func (c *Config) Serving() (serve.Config, error) {
	config := serve.Config{Seed: c.Seed, Logger: c.Logger, Workers: 1}
	config.Compile = func(g *ir.Graph, traits device.Traits) (program.Program, error) {
		dump, err := dumper(0, c.Logger)
		if err != nil {
			return nil, err
		}
		return compile.Forward(g, compile.Settings{FuseAttention: traits.FusesAttention, Dump: dump})
	}
	if c.CUDA {
		config.Open = func(bool, *cpu.PackedWeights) (device.Device, error) { return c.openDevice(0, 1) }
		return config, c.err
	}
	// A lone caller has all the threads. Callers that overlap keep the cores busy
	// by themselves, so each further one has only its own.
	threads := c.threadCount()
	config.Workers = max(threads, (&Config{}).threadCount(), 2)
	config.Open = func(first bool, packed *cpu.PackedWeights) (device.Device, error) {
		if first {
			return cpu.NewSharing(threads, packed), nil
		}
		return cpu.NewSharing(1, packed), nil
	}
	return config, errors.Join(c.err, isa.Check())
}

// CopyWeights is a state.Source that reads the machine's present weights and statistics.
func (m *Machine) CopyWeights(into []state.Tensor) error {
	return m.do(func() error {
		own, err := m.weightsAndStatistics()
		if err != nil {
			return err
		}
		if err := m.executor.Settle(); err != nil {
			return midstream(err)
		}
		model := m.planning.Model
		if wanted := countStatistics(into); wanted > 0 && wanted != len(model.Statistics) {
			return fmt.Errorf("the machine has %d BatchNorms and the predictor's graph %d, so they cannot be matched by their order; "+
				"to serve from the machine's own graph, call SyncWeights and pass nil for the weights", len(model.Statistics)/2, wanted/2)
		}
		buffer := make([]byte, state.PieceBytes)
		for _, t := range into {
			if err := copyWeight(t, own, m.audit.inputs.all, buffer); err != nil {
				return err
			}
		}
		return nil
	})
}

func countStatistics(tensors []state.Tensor) int {
	return len(slices.DeleteFunc(slices.Clone(tensors), func(t state.Tensor) bool { return t.Role != state.Statistic }))
}

func copyWeight(into state.Tensor, weights []state.Tensor, inputs []*watched, buffer []byte) error {
	if i := slices.IndexFunc(weights, func(t state.Tensor) bool { return t.Name == into.Name }); i >= 0 {
		from := weights[i]
		if from.DType != into.DType || !slices.Equal(from.Shape, into.Shape) {
			return fmt.Errorf("the machine's %q is %v%v, and the predictor's %v%v", from.Name, from.DType, from.Shape, into.DType, into.Shape)
		}
		return from.InPieces(buffer, func(offset int, piece []byte) error {
			return errors.Join(from.Read(offset, piece), into.Write(offset, piece))
		})
	}
	i := slices.IndexFunc(inputs, func(input *watched) bool { return input.Name == into.Name })
	if i < 0 {
		return fmt.Errorf("the machine has no weight %q; list it among the predictor's inputs, or make it with nn.Constant", into.Name)
	}
	if inputs[i].declared || inputs[i].isBatch() {
		return fmt.Errorf("%q is data to the machine; list it among the predictor's inputs, or if it is a weight, give it to WithFrozen", into.Name)
	}
	// A fixed input of another shape, such as a mask for another length, keeps its node's value.
	leaf := inputs[i]
	if leaf.Port.Buffer.DType != into.DType || !slices.Equal(leaf.Port.Shape, into.Shape) || leaf.Spec.Check(leaf.Value()) != nil {
		return nil
	}
	return into.Write(0, values.Flat(leaf.Value()))
}
