package comm_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// rejoin makes another group of the same ranks, with other settings.
func rejoin(t *testing.T, change func(*comm.Config)) *comm.Comm {
	config := testConfig(t, os.Getenv)
	config.Host = environ.PretendedHost(os.Getenv, config.Rank)
	change(&config)
	c, err := comm.Join(t.Context(), config)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// In five hosts of two, rank 3 is no neighbour of rank 6.
func TestWaitingRanksNameTheLateOneAndGoOn(t *testing.T) {
	onHosts(t, []int{2, 2, 2, 2, 2}, func(t *testing.T, _ *comm.Comm) {
		path := filepath.Join(ddptest.TempDir(t), "log")
		log, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
		must(t, err)
		defer log.Close()
		c := rejoin(t, func(config *comm.Config) {
			config.StallWarning = 300 * time.Millisecond
			if config.Rank == 6 {
				config.Logger = zerolog.New(log)
			}
		})
		if c.Rank() == 3 {
			defer func() {
				text, _ := os.ReadFile(path)
				t.Logf("rank 6 has logged:\n%s", text)
			}()
			eventually(t, "rank 6 has warned twice", func() bool {
				text, _ := os.ReadFile(path)
				return strings.Count(string(text), `for rank 3 to start collective 1, all-reduce (sum) of 5 float32 for \"the loss\"`) >= 2
			})
		}
		data := filled(5, 1)
		r := sumOf(data)
		r.Label = "the loss"
		must(t, c.Do(t.Context(), r))
		expectAll(t, data, 10)
	})
}

func TestWaitThatNobodyIsBlockedInIsNoStall(t *testing.T) {
	over(t, "tcp", 2, func(t *testing.T, _ *comm.Comm) {
		c := rejoin(t, func(config *comm.Config) { config.CollectiveTimeout = 2 * time.Second })
		r := sumOf(filled(5, 1))
		if c.Rank() == 1 {
			time.Sleep(3500 * time.Millisecond)
		}
		c.Start(r)
		eventually(t, "the request is done", r.Done)
		must(t, c.Wait(t.Context(), r))
	})
}

func TestProgressNamesTheRankThatIsBehind(t *testing.T) {
	over(t, "tcp", 3, func(t *testing.T, _ *comm.Comm) {
		c := rejoin(t, func(config *comm.Config) { config.CollectiveTimeout = 2 * time.Second })
		progress := c.NewProgress()
		progress.Set([]uint64{7, 7, 6}[c.Rank()])
		rendezvousByFile(t, c, "counted")
		eventually(t, "the group has failed", func() bool {
			if c.Rank() == 0 {
				progress.Waiting(7, "bucket 2")
			}
			return c.Err() != nil
		})
		expectFault(t, c.Err(), 2, fault.ErrCollectiveTimeout, "for rank 2 to start bucket 2")
	})
}
