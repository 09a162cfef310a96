// Package serve runs graphs forward only, for any number of goroutines on one
// copy of the weights. It is the inside of ddp.Predictor and ddp.Generator.
package serve

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Config says where to run.
type Config struct {
	// Open opens the device of one worker; first is set for the one that is preferred.
	Open func(first bool, packed *cpu.PackedWeights) (device.Device, error)
	// Compile lowers a forward graph for a device.
	Compile func(*ir.Graph, device.Traits) (program.Program, error)
	// Workers bounds the runs that go on at once.
	Workers int
	Seed    uint64
	Logger  zerolog.Logger
}

var errClosed = errors.New("it is closed")

// pool lends workers to goroutines, and holds the latest weights.
type pool struct {
	Config
	traits device.Traits
	// loading lets one load go on at a time, so that none is lost.
	loading sync.Mutex

	mu      sync.Mutex
	freed   sync.Cond
	workers []*worker
	latest  *snapshot // nil once closed
	runs    uint64
}

// worker is a device with memory for one run's activations.
type worker struct {
	busy     bool
	executor *exec.Executor
	weights  *snapshot
	loaded   map[*compiled]*exec.Executable
	// holds is the sequence whose cache is in the device's own memory, if it has any.
	holds *Sequence
}

// compiled is a program with the number of its slots for moving slices.
type compiled struct {
	program program.Program
	slots   int
}

func newPool(config Config) (*pool, error) {
	probe, err := config.Open(false, nil)
	if err != nil {
		return nil, err
	}
	p := &pool{Config: config, traits: probe.Traits(), workers: make([]*worker, config.Workers)}
	p.freed.L = &p.mu
	for i := range p.workers {
		p.workers[i] = &worker{}
	}
	return p, probe.Close()
}

func (p *pool) weights() (*snapshot, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.latest == nil {
		return nil, errClosed
	}
	return p.latest, nil
}

// replace makes the weights that later runs use from the present ones.
func (p *pool) replace(next func(*snapshot) (*snapshot, error)) error {
	p.loading.Lock()
	defer p.loading.Unlock()
	s, err := p.weights()
	if err == nil {
		s, err = next(s)
	}
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest = s
	for _, w := range p.workers {
		if !w.busy { // or it would keep the old weights alive
			err = cmp.Or(err, w.close())
		}
	}
	return err
}

// with calls body on the device of the first free worker, and gives it a seed for random nodes.
func (p *pool) with(weights *snapshot, body func(w *worker, seed uint64) error) error {
	i, seed := p.take()
	if i < 0 {
		return errClosed
	}
	w := p.workers[i]
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		w.busy = false
		p.freed.Broadcast()
	}()
	if w.weights != weights {
		if err := w.close(); err != nil {
			return err
		}
		dev, err := p.Open(i == 0, weights.packed)
		if err != nil {
			return err
		}
		w.executor, w.weights, w.loaded = exec.New(dev, exec.Groups{}), weights, map[*compiled]*exec.Executable{}
	}
	dev := w.executor.Device
	dev.Enter()
	defer dev.Leave()
	return body(w, seed)
}

// take waits for a free worker, and returns -1 if the pool is closed.
func (p *pool) take() (index int, seed uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.latest != nil {
		index = slices.IndexFunc(p.workers, func(w *worker) bool { return !w.busy })
		if index >= 0 {
			p.workers[index].busy = true
			p.runs++
			return index, prim.Bits(p.Seed, p.runs)
		}
		p.freed.Wait()
	}
	return -1, 0
}

// close waits for the runs that have begun.
func (p *pool) close() (err error) {
	p.loading.Lock()
	defer p.loading.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest = nil
	p.freed.Broadcast()
	for _, w := range p.workers {
		for w.busy {
			p.freed.Wait()
		}
		err = cmp.Or(err, w.close())
	}
	return err
}

func (w *worker) close() (err error) {
	if w.executor == nil {
		return nil
	}
	dev := w.executor.Device
	dev.Enter()
	err = w.evict()
	dev.Leave()
	w.executor, w.weights, w.loaded = nil, nil, nil
	return cmp.Or(err, dev.Close())
}

func (w *worker) load(c *compiled) error {
	executable, err := w.executor.Load(c.program, false)
	if err != nil {
		return err
	}
	for _, external := range executable.Externals {
		if memory := w.weights.memory[external.Buffer]; memory != nil {
			err = cmp.Or(err, w.executor.Bind(external.Buffer, memory))
		}
	}
	if err == nil {
		w.loaded[c] = executable
	}
	return err
}

// binding is the host memory of an input or output, for one run.
type binding struct {
	buffer *program.Buffer
	memory []byte
}

// run runs a program, whose last slot has moved by position.
func (w *worker) run(c *compiled, inputs, outputs []binding, position int, seed uint64) (err error) {
	if w.loaded[c] == nil {
		if err := w.load(c); err != nil {
			return err
		}
	}
	for _, in := range inputs {
		err = cmp.Or(err, w.executor.Bind(in.buffer, in.memory))
	}
	for _, out := range outputs {
		err = cmp.Or(err, w.executor.Point(out.buffer, out.memory))
	}
	if err != nil {
		return err
	}
	moves := make([]int, c.slots+1)
	moves[c.slots] = position
	return w.loaded[c].Run(&program.Step{Seed: seed}, exec.Kind{}, moves)
}
