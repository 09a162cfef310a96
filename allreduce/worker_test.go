package allreduce_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/allreduce"
)

// The tests of faults and launchers run this binary as an ordinary program,
// which plays the part named in roleVariable and prints an event a line.
const roleVariable = "LOCKSTEP_TEST_ROLE"

type event struct {
	Name                          string // "joined", "done" or "ended"
	Rank, World, Local, LocalSize int
	Transport                     string
	Restarts                      int
	Blamed                        int
	Cause, Error                  string
	At                            time.Time
}

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(work(role))
	}
	// Ranks that are given no token must not touch the user's own.
	home, err := os.MkdirTemp("", "lockstep-home")
	if err != nil || os.Setenv("XDG_CONFIG_HOME", home) != nil {
		panic(err)
	}
	status := m.Run()
	_ = os.RemoveAll(home)
	os.Exit(status)
}

func announce(e event) {
	e.At = time.Now()
	e.Restarts, _ = strconv.Atoi(os.Getenv("TORCHELASTIC_RESTART_COUNT"))
	_ = json.NewEncoder(os.Stdout).Encode(e)
}

func work(role string) int {
	group, err := allreduce.Default()
	if err == nil {
		announce(event{
			Name: "joined", Rank: group.Rank(), World: group.WorldSize(),
			Local: group.LocalRank(), LocalSize: group.LocalWorldSize(), Transport: group.Transport(),
		})
		err = roles[role](context.Background(), group)
	}
	done := event{Name: "done", Blamed: -1}
	if err != nil {
		done.Error = err.Error()
	}
	if failure := (*allreduce.Error)(nil); errors.As(err, &failure) {
		done.Blamed, done.Cause = failure.Rank, failure.Cause.Error()
	}
	announce(done)
	ended := event{Name: "ended"}
	if untidy := errors.Join(group.Close(), goleak.Find(goleak.IgnoreAnyFunction("io.Copy"))); untidy != nil {
		ended.Error = untidy.Error()
	}
	announce(ended)
	if err != nil {
		return 1
	}
	return 0
}

// sum checks an all-reduce of n elements.
func sum(ctx context.Context, g *allreduce.Group, n int) error {
	data := make([]float32, n)
	for i := range data {
		data[i] = float32(i%1000 + g.Rank())
	}
	if err := allreduce.AllReduce(ctx, g, data, allreduce.Sum); err != nil {
		return err
	}
	for i, x := range data {
		if want := float32(i%1000*g.WorldSize() + g.WorldSize()*(g.WorldSize()-1)/2); x != want {
			return fmt.Errorf("element %d is %v, want %v", i, x, want)
		}
	}
	return nil
}

// train sums until some rank's standard input is closed.
func train(ctx context.Context, g *allreduce.Group) error {
	stopping, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	for {
		stopped := []int{0}
		if stopping.Err() != nil {
			stopped[0] = 1
		}
		if err := cmp.Or(sum(ctx, g, 100_000), allreduce.AllReduce(ctx, g, stopped, allreduce.Max)); err != nil || stopped[0] == 1 {
			return err
		}
		time.Sleep(2 * time.Millisecond)
	}
}

type role = func(context.Context, *allreduce.Group) error

// onCue waits for standard input to close, so that a test can time what follows.
func onCue(then role) role {
	return func(ctx context.Context, g *allreduce.Group) error {
		_, _ = io.Copy(io.Discard, os.Stdin)
		return then(ctx, g)
	}
}

func reduce[T allreduce.Element](n int, op allreduce.Op) role {
	return onCue(func(ctx context.Context, g *allreduce.Group) error {
		return allreduce.AllReduce(ctx, g, make([]T, n), op)
	})
}

var roles = map[string]role{
	"train":  train,
	"once":   func(ctx context.Context, g *allreduce.Group) error { return sum(ctx, g, 1<<20) },
	"usual":  reduce[float32](100_000, allreduce.Sum),
	"longer": reduce[float32](100_001, allreduce.Sum),
	"max":    reduce[float32](100_000, allreduce.Max),
	"int32":  reduce[int32](100_000, allreduce.Sum),
	"broadcast": onCue(func(ctx context.Context, g *allreduce.Group) error {
		return allreduce.Broadcast(ctx, g, make([]float32, 100_000), g.Rank())
	}),
	"close": onCue(func(context.Context, *allreduce.Group) error { return nil }),
	"exit": onCue(func(context.Context, *allreduce.Group) error {
		os.Exit(0)
		return nil
	}),
	"broadcast and exit": func(ctx context.Context, g *allreduce.Group) error {
		data := make([]byte, 3<<20)
		data[len(data)-1] = byte(1 + g.Rank())
		if err := allreduce.Broadcast(ctx, g, data, 0); err != nil || data[len(data)-1] != 1 {
			return fmt.Errorf("got %d: %w", data[len(data)-1], err)
		}
		announce(event{Name: "done", Blamed: -1})
		os.Exit(0)
		return nil
	},
	"more groups": func(ctx context.Context, first *allreduce.Group) error {
		for range 3 {
			second, err := allreduce.Join(ctx, allreduce.WithBackend(allreduce.TCP))
			if err != nil {
				return err
			}
			beside := make(chan error)
			go func() { beside <- sum(ctx, first, 50_000) }()
			if err := errors.Join(sum(ctx, second, 70_000), <-beside, second.Close(), first.Close()); err != nil {
				return err
			}
			if first, err = allreduce.Default(); err != nil {
				return err
			}
		}
		return errors.Join(sum(ctx, first, 1), first.Close())
	},
	"fail alone": func(ctx context.Context, g *allreduce.Group) error {
		_, err := os.Stat(os.Getenv("MARKER"))
		if barrierErr := g.Barrier(ctx); err == nil || barrierErr != nil {
			return cmp.Or(barrierErr, sum(ctx, g, 1000))
		}
		if g.Rank() == 1 && os.WriteFile(os.Getenv("MARKER"), nil, 0o600) == nil {
			os.Exit(3)
		}
		time.Sleep(time.Hour) // busy until its agent ends it
		return nil
	},
	"fail at first": func(ctx context.Context, g *allreduce.Group) error {
		if restarts, _ := strconv.Atoi(os.Getenv("TORCHELASTIC_RESTART_COUNT")); restarts == 0 && g.Rank() == 1 {
			os.Exit(3)
		}
		return sum(ctx, g, 1000)
	},
}
