//go:build gpu && linux && cgo

package nccl

import (
	"errors"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

const (
	watchInterval = 20 * time.Millisecond
	// defaultTimeout is how long a collective may wait for ranks that are alive.
	defaultTimeout = 10 * time.Minute
	// linger is how long a collective may stand still once a rank has left. The
	// rank may have done its part first, and then the rest is quick.
	linger = 2 * time.Second
	// closeLimit bounds each wait for the other ranks while closing.
	closeLimit = 5 * time.Second
)

// watch owns the end of the communicator's life. NCCL has no timeout and need
// not notice a dead peer, so this goroutine does, and aborts it. Every
// communicator has its own, since one abort can wait for another.
func (c *Communicator) watch() {
	defer close(c.closed)
	defer c.gpu.Close()
	_ = c.fail(c.gpu.Enter())
	defer c.gpu.Leave()
	c.patrol()

	// Once there is a failure, or Close was called, nobody else enters NCCL.
	c.mu.Lock()
	healthy := c.Err() == nil && c.retire() == nil && c.started == c.finished
	c.mu.Unlock()
	if healthy && c.finalize() == nil {
		_ = c.handle.Destroy() // the work is done, whatever it says
	} else {
		_ = c.handle.Abort() // the failure that led here is the one to report
	}
	for i := range c.flights {
		_ = native.DestroyEvent(&c.flights[i].done)
	}
}

// patrol returns after a failure or Close.
func (c *Communicator) patrol() {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	var lastWhole time.Time // when no rank had left yet
	for {
		select {
		case <-c.closing:
			return
		case <-ticker.C:
		}
		departed := c.group.Departed()
		if departed == nil || lastWhole.IsZero() {
			lastWhole = time.Now()
		}
		if c.fail(c.locked(func() error { return c.inspect(departed, lastWhole) })) != nil {
			return
		}
	}
}

// inspect returns a reason to abort, or nil. The caller holds mu.
func (c *Communicator) inspect(departed error, lastWhole time.Time) error {
	if err := c.handle.State(); err != nil && !errors.Is(err, native.ErrInProgress) {
		return err
	}
	if err := c.retire(); err != nil || c.started == c.finished {
		return err
	}
	f, waited := &c.flights[c.finished%window], time.Since(c.oldestSince)
	if gone, ok := errors.AsType[*fault.Error](departed); ok && min(waited, time.Since(lastWhole)) > linger {
		return fault.New(gone.Rank, gone.Cause, "%v, while NCCL needed it for the %s %q", gone, f.kind, f.label)
	}
	if waited > c.timeout {
		return fmt.Errorf("NCCL's %s %q has not finished in %v: check that all ranks take the same steps, set NCCL_DEBUG=WARN to hear from NCCL, or raise DDP_NCCL_TIMEOUT",
			f.kind, f.label, c.timeout)
	}
	return c.group.Err()
}

// blame names the rank behind an error of NCCL's, if one has left.
func (c *Communicator) blame(err error) error {
	_, named := errors.AsType[*fault.Error](err)
	if gone, ok := errors.AsType[*fault.Error](c.group.Departed()); ok && !named {
		return fault.New(gone.Rank, gone.Cause, "%v: %w", gone, err)
	}
	return err
}

func (c *Communicator) finalize() error {
	err := c.handle.Finalize()
	for start := time.Now(); errors.Is(err, native.ErrInProgress) && time.Since(start) < closeLimit; err = c.handle.State() {
		native.Pause(start)
	}
	return err
}
