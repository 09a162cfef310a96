//go:build gpu && linux && cgo

package nccl

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

const (
	watchInterval = 20 * time.Millisecond
	// unremarkable is a wait that is not worth looking into.
	unremarkable = 500 * time.Millisecond
	// linger is how long a collective may stand still once a rank has left. The
	// rank may have done its part first, and then the rest is quick.
	linger = 2 * time.Second
	// closeLimit bounds each wait for the other ranks while closing.
	closeLimit = 5 * time.Second
)

// watch owns the end of the communicator's life. NCCL has no timeout and need
// not notice a dead peer, so this goroutine does, and aborts it. Every
// communicator has its own, since one abort can wait for another.
//
// Behind a collective that cannot finish, a stream's queue fills. The next
// launch then blocks inside the driver, and so may every other thread's call,
// even a query. Until it has aborted, the watchdog therefore makes no driver
// call, and waits for no lock that is held across one: poll does that.
func (c *Communicator) watch() {
	defer close(c.closed)
	defer c.gpu.Close()
	_ = c.fail(c.gpu.Enter())
	defer c.gpu.Leave()
	var poller sync.WaitGroup
	poller.Go(c.poll)
	c.patrol()

	// Once there is a failure, or Close was called, nobody else enters NCCL.
	// A call that is still inside is not blocking, and the window leaves it room.
	c.inside.Lock()
	if c.Err() == nil && c.ledger.unfinished() == 0 && c.finalize() == nil {
		_ = c.handle.Destroy() // the work is done, whatever it says
	} else {
		_ = c.handle.Abort() // the failure that led here is the one to report
	}
	c.inside.Unlock()
	poller.Wait()
	<-c.closing
	c.ledger.close()
}

// poll keeps the ledger up to date, and looks for NCCL's own errors, until a failure or Close.
func (c *Communicator) poll() {
	_ = c.fail(c.gpu.Enter())
	defer c.gpu.Leave()
	c.repeat(func() error {
		err := c.locked(c.handle.State)
		if err != nil && !errors.Is(err, native.ErrInProgress) {
			return err
		}
		return c.ledger.retire()
	})
}

// patrol returns after a failure or Close.
func (c *Communicator) patrol() {
	lastWhole := time.Now() // when no rank had left yet
	c.repeat(func() error {
		departed := c.group.Departed()
		if departed == nil {
			lastWhole = time.Now()
		}
		return cmp.Or(c.Err(), c.inspect(departed, lastWhole), c.group.Err())
	})
}

func (c *Communicator) repeat(check func() error) {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	for {
		select {
		case <-c.closing:
			return
		case <-ticker.C:
		}
		if c.fail(check()) != nil {
			return
		}
	}
}

// inspect returns a reason to give up on the oldest unfinished call, or nil.
func (c *Communicator) inspect(departed error, lastWhole time.Time) error {
	oldest, number, waited, ok := c.ledger.oldest()
	if !ok || waited < unremarkable {
		return nil
	}
	what := fmt.Sprintf("%s %q", oldest.kind, oldest.label)
	if gone, ok := errors.AsType[*fault.Error](departed); ok && min(waited, time.Since(lastWhole)) > linger {
		return fault.New(gone.Rank, gone.Cause, "%v, while NCCL needed it for the %s", gone, what)
	}
	c.progress.Waiting(number, what+" on NCCL")
	if c.timeout > 0 && waited > c.timeout {
		return fmt.Errorf("NCCL's %s has not finished in %v: check that all ranks take the same steps, set NCCL_DEBUG=WARN to hear from NCCL, or raise DDP_NCCL_TIMEOUT",
			what, c.timeout)
	}
	return nil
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
