package comm_test

import (
	"errors"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/fault"
)

func TestPolling(t *testing.T) {
	for _, transport := range []string{"shm", "tcp", "shm+tcp"} {
		t.Run(transport, func(t *testing.T) { over(t, transport, 3, checkPolling) })
	}
}

func checkPolling(t *testing.T, c *comm.Comm) {
	// Rank 0 starts well ahead of the others, so that its start cannot finish the request.
	start := func() (*comm.Request, []float32) {
		data := filled(1<<20, 1)
		r := sumOf(data)
		if c.Rank() != 0 {
			time.Sleep(20 * time.Millisecond)
		}
		c.StartPolled(r)
		return r, data
	}
	t.Run("polling alone finishes a request", func(t *testing.T) {
		r, data := start()
		eventually(t, "the request is done", func() bool { c.Poll(); return r.Done() })
		expectAll(t, data, 3)
	})
	t.Run("the goroutine takes over", func(t *testing.T) {
		r, data := start()
		c.HandOver()
		eventually(t, "the request is done", r.Done)
		expectAll(t, data, 3)
	})
	t.Run("a waiter that falls asleep is woken", func(t *testing.T) {
		r, data := start()
		must(t, c.Wait(t.Context(), r))
		expectAll(t, data, 3)
	})
	t.Run("a failure ends the polling", func(t *testing.T) {
		passed := comm.Request{Kind: comm.Barrier}
		_ = c.Do(t.Context(), &passed) // rank 1 may be through, and have aborted, first
		if c.Rank() == 1 {
			c.Abort(errors.New("gave up"))
		}
		r, _ := start()
		eventually(t, "the request has failed", func() bool { c.Poll(); return r.Done() })
		if err := c.Wait(t.Context(), r); !errors.Is(err, fault.ErrAborted) {
			t.Errorf("got %v, want the abort", err)
		}
	})
}
