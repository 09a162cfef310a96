package allreduce_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t *testing.T, what string, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s gave %v, want %v", what, got, want)
	}
}

func expectWords(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want one with %q", err, words)
	}
}

func Example() {
	group, err := allreduce.Default()
	if err != nil {
		fmt.Println(err)
		return
	}
	defer group.Close()

	loss := []float64{0.25}
	if err := allreduce.AllReduce(context.Background(), group, loss, allreduce.Mean); err != nil {
		fmt.Println(err)
		return
	}
	fmt.Printf("mean loss over %d rank: %v\n", group.WorldSize(), loss[0])
	// Output: mean loss over 1 rank: 0.25
}

func TestEveryCollective(t *testing.T) {
	type celsius float32
	for _, backend := range []allreduce.Backend{allreduce.Auto, allreduce.TCP, allreduce.MPI} {
		t.Run(string(backend), func(t *testing.T) {
			ddptest.Run(t, 3, func(t *testing.T, g *allreduce.Group) {
				ctx, rank := t.Context(), g.Rank()
				if g.WorldSize() != 3 || g.LocalWorldSize() != 3 || g.LocalRank() != rank {
					t.Fatalf("rank %d of %d is local rank %d of %d", rank, g.WorldSize(), g.LocalRank(), g.LocalWorldSize())
				}
				checkType[celsius](t, g)
				checkType[float64](t, g)
				checkType[int](t, g)
				checkType[int32](t, g)
				checkType[int64](t, g)
				checkType[byte](t, g)

				mean, poisoned := []float64{float64(rank)}, []float32{[]float32{1, float32(math.NaN()), 3}[rank]}
				works := []*allreduce.Work{
					allreduce.StartAllReduce(ctx, g, mean, allreduce.Mean),
					allreduce.StartAllReduce(ctx, g, poisoned, allreduce.Max),
					allreduce.StartAllReduce[float32](ctx, g, nil, allreduce.Sum),
					g.StartBarrier(ctx),
				}
				for _, work := range slices.Backward(works) {
					must(t, errors.Join(work.Wait(), work.Wait()))
				}
				if mean[0] != 1 || !math.IsNaN(float64(poisoned[0])) {
					t.Errorf("the mean is %v, and the max with a NaN is %v", mean, poisoned)
				}
			}, ddptest.WithBackend(backend))
		})
	}
}

func checkType[T allreduce.Element](t *testing.T, g *allreduce.Group) {
	ctx, rank := t.Context(), T(g.Rank())
	for i, want := range [][]T{{3, 27}, {2, 10}, {0, 8}} {
		op, data := []allreduce.Op{allreduce.Sum, allreduce.Max, allreduce.Min}[i], []T{rank, 10 - rank}
		must(t, allreduce.AllReduce(ctx, g, data, op))
		expect(t, op.String(), data, want...)
	}
	first, second := []T{rank}, []T{rank}
	must(t, errors.Join(allreduce.Broadcast(ctx, g, first, 2), allreduce.StartBroadcast(ctx, g, second, 1).Wait()))
	expect(t, "broadcast", append(first, second...), 2, 1)

	src, part, all := []T{1, 2, 3, 4, 5, rank}, make([]T, 2), make([]T, 6)
	scatter := allreduce.StartReduceScatter(ctx, g, part, src, allreduce.Sum)
	must(t, errors.Join(allreduce.StartAllGather(ctx, g, all, part).Wait(), scatter.Wait()))
	expect(t, "reduce-scatter and all-gather", all, 3, 6, 9, 12, 15, 3)
	expect(t, "the source of a reduce-scatter", src, 1, 2, 3, 4, 5, rank)

	own := src[2*g.Rank():][:2]
	must(t, errors.Join(allreduce.ReduceScatter(ctx, g, own, src, allreduce.Sum), allreduce.AllGather(ctx, g, src, own)))
	expect(t, "the same in place", src, all...)
}

func TestWithoutALauncherTheWorldIsOne(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	g, err := allreduce.Default()
	must(t, err)
	if again, _ := allreduce.Default(); again != g || g.Rank() != 0 || g.WorldSize() != 1 || g.LocalWorldSize() != 1 || g.Transport() != "none" {
		t.Fatalf("rank %d of %d over %s", g.Rank(), g.WorldSize(), g.Transport())
	}
	part, all := make([]float32, 2), make([]float32, 2)
	must(t, allreduce.ReduceScatter(t.Context(), g, part, []float32{1, 2}, allreduce.Mean))
	must(t, errors.Join(allreduce.AllGather(t.Context(), g, all, part), g.Barrier(t.Context())))
	expect(t, "a group of one", all, 1, 2)

	must(t, errors.Join(g.Close(), g.Close()))
	if err := g.Barrier(t.Context()); !errors.Is(err, allreduce.ErrClosed) {
		t.Errorf("a closed group gave %v", err)
	}
	g, err = allreduce.Default()
	must(t, err)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := g.Barrier(ended); !errors.Is(err, context.Canceled) {
		t.Errorf("an ended context gave %v", err)
	}
	g, err = allreduce.Default()
	must(t, err)
	must(t, errors.Join(g.Barrier(t.Context()), g.Close()))
}

func TestBadArgumentsLeaveTheGroupUsable(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, g *allreduce.Group) {
		ctx, four := t.Context(), make([]float32, 4)
		expectWords(t, allreduce.Broadcast(ctx, g, four, 2), "root 2")
		expectWords(t, allreduce.StartBroadcast(ctx, g, four, -1).Wait(), "root -1")
		expectWords(t, allreduce.AllReduce(ctx, g, four, 9), "no reduction number 9")
		expectWords(t, allreduce.AllReduce(ctx, g, []int{1}, allreduce.Mean), "use Sum and divide")
		expectWords(t, allreduce.AllGather(ctx, g, four, four[:3]), "dst has 4 elements; it needs 6")
		expectWords(t, allreduce.StartReduceScatter(ctx, g, nil, four, allreduce.Sum).Wait(), "src has 4 elements; it needs 0")
		expectWords(t, allreduce.ReduceScatter(ctx, g, four[1:3], four, allreduce.Sum), "overlaps")
		expectWords(t, allreduce.AllGather(ctx, nil, four, four), "group is not set")
		expectWords(t, new(allreduce.Group).Barrier(ctx), "group is not set")
		must(t, g.Barrier(ctx))
	})
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{
		"DDP_BACKEND": "carrier-pigeon", "DDP_JOIN_TIMEOUT": "10", "DDP_PEER_TIMEOUT": "-1s", "DDP_LOG_LEVEL": "loud", "RANK": "first",
		"DDP_COLLECTIVE_TIMEOUT": "never", "DDP_ENCRYPT": "maybe",
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("WORLD_SIZE", "1")
			t.Setenv(name, value)
			_, err := allreduce.Join(t.Context())
			expectWords(t, err, name)
			expectWords(t, err, value)
		})
	}
	for words, option := range map[string]allreduce.Option{
		`no backend "udp"`:   allreduce.WithBackend("udp"),
		"join timeout":       allreduce.WithJoinTimeout(0),
		"collective timeout": allreduce.WithCollectiveTimeout(0),
		"peer timeout":       allreduce.WithPeerTimeout(-time.Second),
	} {
		_, err := allreduce.Join(t.Context(), option)
		expectWords(t, err, words)
	}
}

func TestInterfaceOptionOutranksTheEnvironment(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		t.Setenv("DDP_INTERFACE", "no-such-device")
		g, err := allreduce.Join(t.Context(), allreduce.WithInterface("127.0.0.1"), allreduce.WithBackend(allreduce.TCP))
		must(t, err)
		must(t, errors.Join(g.Barrier(t.Context()), g.Close()))
	})
}

func TestEndedContextAbortsEveryRank(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, g *allreduce.Group) {
		ctx := t.Context()
		switch g.Rank() {
		case 1:
			var cancel func()
			ctx, cancel = context.WithTimeout(ctx, 20*time.Millisecond)
			defer cancel()
		case 2:
			// It stays out until the group has failed, which a new group's arrival shows.
			defer func() { expectWords(t, g.Barrier(ctx), "rank 1 aborted") }()
		}
		if g.Rank() != 2 {
			err := g.Barrier(ctx)
			var failure *allreduce.Error
			if !errors.As(err, &failure) || failure.Rank != 1 || failure.Cause != allreduce.ErrAborted || //nolint:errorlint // the field is the sentinel itself
				errors.Is(err, context.DeadlineExceeded) != (g.Rank() == 1) {
				t.Errorf("got %v", err)
			}
		}
		fresh, err := allreduce.Join(t.Context())
		must(t, err)
		must(t, errors.Join(fresh.Barrier(t.Context()), fresh.Close()))
	})
}

func TestBlockingCallsDoNotAllocate(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, g *allreduce.Group) {
		ctx, data := t.Context(), make([]float32, 1024)
		if n := testing.AllocsPerRun(200, func() { must(t, allreduce.AllReduce(ctx, g, data, allreduce.Sum)) }); n > 0 {
			t.Errorf("%v allocations a call", n)
		}
		must(t, g.Barrier(ctx)) // the news of a rank that leaves would count on the other
	})
}
