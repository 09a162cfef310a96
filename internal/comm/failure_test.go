package comm_test

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// rendezvousByFile returns once all ranks have called it with the same name, without using the group.
func rendezvousByFile(t *testing.T, c *comm.Comm, name string) {
	prefix := filepath.Join(ddptest.TempDir(t), name)
	must(t, os.WriteFile(prefix+strconv.Itoa(c.Rank()), nil, 0o600))
	for rank := range c.WorldSize() {
		eventually(t, "all ranks have got to "+name, func() bool {
			_, err := os.Stat(prefix + strconv.Itoa(rank))
			return err == nil
		})
	}
}

func expectFault(t *testing.T, err error, rank int, cause error, words string) {
	t.Helper()
	var failure *fault.Error
	if !errors.As(err, &failure) || failure.Rank != rank || !errors.Is(err, cause) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %#v (%v), want rank %d, %q and the words %q", failure, err, rank, cause, words)
	}
}

func TestFailureInASubgroupFailsAllAndNamesJobRanks(t *testing.T) {
	over(t, "shm+tcp", 4, func(t *testing.T, c *comm.Comm) {
		pair, err := c.Split(t.Context(), c.Rank()/2)
		must(t, err)
		rendezvousByFile(t, c, "split")
		if c.Rank() >= 2 {
			expectFault(t, pair.Do(t.Context(), sumOf(make([]float32, c.Rank()))), 3, fault.ErrMismatch, "but rank 2 called")
		}
		<-c.Done()
		<-pair.Done()
		expectFault(t, c.Err(), 3, fault.ErrMismatch, "rank 3 called")
	})
}

func TestAbortReachesIdleRanks(t *testing.T) {
	over(t, "tcp", 3, func(t *testing.T, c *comm.Comm) {
		rendezvousByFile(t, c, "joined")
		cause := errors.New("the disk is full")
		if c.Rank() == 1 {
			c.Abort(cause)
			expectFault(t, c.Err(), 1, cause, "rank 1")
		}
		<-c.Done()
		expectFault(t, c.Do(t.Context(), sumOf(nil)), 1, fault.ErrAborted, "the disk is full")
	})
}

func TestDepartureAloneIsNoFailure(t *testing.T) {
	over(t, "tcp", 2, func(t *testing.T, c *comm.Comm) {
		must(t, c.Departed())
		rendezvousByFile(t, c, "joined")
		if c.Rank() == 0 {
			eventually(t, "rank 1 has left", func() bool { return c.Departed() != nil })
			expectFault(t, c.Departed(), 1, fault.ErrPeerLost, "rank 1 has closed")
			must(t, c.Err())
		}
	})
}

func TestCloseFailsWhatIsUnfinished(t *testing.T) {
	over(t, "tcp", 2, func(t *testing.T, c *comm.Comm) {
		if c.Rank() == 0 {
			requests := make([]*comm.Request, 100)
			for i := range requests {
				requests[i] = sumOf(make([]float32, 1))
				c.Start(requests[i])
			}
			must(t, c.Close())
			for _, r := range requests {
				expectFault(t, c.Wait(t.Context(), r), 0, fault.ErrClosed, "closed")
			}
		}
		rendezvousByFile(t, c, "closed")
	})
}

func TestEveryBackendNamesFaults(t *testing.T) {
	t.Run("mismatch", func(t *testing.T) {
		everyBackend(t, 2, func(t *testing.T, c *comm.Comm) {
			r := &comm.Request{Kind: comm.AllReduce, Op: comm.Op(c.Rank()), Data: make([]byte, 1<<20), Label: "bucket 3"}
			expectFault(t, c.Do(t.Context(), r), 1, fault.ErrMismatch, `(mean) of 262144 float32 for "bucket 3"`)
		})
	})
	t.Run("a rank closes a subgroup early", func(t *testing.T) {
		everyBackend(t, 2, func(t *testing.T, c *comm.Comm) {
			both, err := c.Split(t.Context(), 0)
			must(t, err)
			if c.Rank() == 1 {
				must(t, both.Close())
				<-c.Done()
				return
			}
			expectFault(t, both.Do(t.Context(), sumOf(filled(1<<20, 1))), 1, fault.ErrPeerLost, "broke off")
		})
	})
}

func TestCollectivesOfTwoMachinesDoNotPair(t *testing.T) {
	over(t, "tcp", 2, func(t *testing.T, c *comm.Comm) {
		machines := []*comm.Comm{c.ForMachine(), c.ForMachine()}
		must(t, machines[1].Do(t.Context(), sumOf(filled(8, 1))))
		err := machines[c.Rank()].Do(t.Context(), sumOf(filled(8, 1)))
		expectFault(t, err, 1, fault.ErrMismatch, "float32 in machine 2, but rank 0 called all-reduce (sum) of 8 float32 in machine 1")
	})
}
