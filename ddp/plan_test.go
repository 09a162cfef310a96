package ddp_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func simulate(t *testing.T, world int, opts ...ddp.Option) (*ddp.Plan, error) {
	t.Helper()
	m := zoo.MLP(sized(0))
	return ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: world, BitsPerSecond: 1e6, Latency: time.Microsecond}, append(opts, ddp.WithLoss(m.Loss))...)
}

func contents(plan *ddp.Plan) string {
	var buckets []string
	for _, b := range plan.Buckets {
		buckets = append(buckets, strings.Join(b.Params, " "))
	}
	return strings.Join(buckets, " | ")
}

func TestBucketOptions(t *testing.T) {
	for want, option := range map[string]ddp.Option{
		"head.b head.w | l1.b l1.w | l0.b l0.w": ddp.WithBucketCap(1000),
		"l1.b l1.w | head.b head.w l0.b l0.w":   ddp.WithBuckets([]string{"l1."}),
		"head.b head.w l1.b l1.w | l0.b l0.w":   ddp.WithBuckets([]string{"l0."}, []string{"l1.", "head"}),
		"head.b head.w l1.b l1.w l0.b l0.w":     ddp.WithoutOverlap(),
	} {
		plan, err := simulate(t, 2, option)
		ok(t, err)
		if contents(plan) != want {
			t.Errorf("got the buckets %s, want %s", contents(plan), want)
		}
	}
	for want, opts := range map[string][]ddp.Option{
		`both match the parameter "l1.w"`: {ddp.WithBuckets([]string{"l"}, []string{"l1"})},
		`"l9" matches no`:                 {ddp.WithBuckets([]string{"l0", "l9"})},
		"contradict each other":           {ddp.WithBuckets([]string{"l0"}), ddp.WithBucketCap(9)},
		"needs WithSharding(ShardParams)": {ddp.WithGatherLimit(1)},
		"is above the bucket cap":         {ddp.WithBucketCap(8), ddp.WithFirstBucketCap(9)},
	} {
		_, err := simulate(t, 2, opts...)
		wantError(t, err, want)
	}
}

func TestSimulatedStepFollowsTheWire(t *testing.T) {
	for _, world := range []int{2, 4096} {
		plan, err := simulate(t, world)
		ok(t, err)
		var bytes int64
		for _, b := range plan.Buckets {
			bytes += b.Bytes
		}
		wire := time.Duration(2 * float64(world-1) / float64(world) * float64(bytes) * 8 / 1e6 * float64(time.Second))
		if plan.Step < wire || plan.Step > wire*11/10+plan.Compute || plan.Step != plan.Compute+plan.Exposed {
			t.Errorf("%d ranks, with %v on the wire:\n%v", world, wire, plan)
		}
	}
}

func TestPlanPrintsAndDraws(t *testing.T) {
	plan, err := simulate(t, 2, ddp.WithBucketCap(1000))
	ok(t, err)
	var drawing strings.Builder
	ok(t, plan.WriteDOT(&drawing))
	for _, want := range []string{"subgraph", "hidden", "exposed", "limiting factor", "l1.w", "peak memory"} {
		if !strings.Contains(plan.String(), want) {
			t.Errorf("%q is missing from\n%v", want, plan)
		}
	}
	if strings.Count(drawing.String(), "subgraph cluster") != 3 || !strings.Contains(drawing.String(), "head.w") {
		t.Errorf("the drawing is\n%s", &drawing)
	}
}

func TestShardingLowersPlannedMemory(t *testing.T) {
	var peaks []int64
	for _, sharding := range []ddp.Sharding{ddp.ShardNone, ddp.ShardOptimizer, ddp.ShardParams} {
		config := sized(0)
		config.Width, config.Depth = 128, 24
		m := zoo.MLP(config)
		plan, err := ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: 8, BitsPerSecond: 1e9},
			ddp.WithLoss(m.Loss), ddp.WithOptimizer(momentum(t)), ddp.WithSharding(sharding))
		ok(t, err)
		peaks = append(peaks, plan.PeakMemory)
	}
	if peaks[1] > peaks[0]*8/10 || peaks[2] > peaks[0]/3 {
		t.Errorf("the peaks are %v", peaks)
	}
}

// Only the first bucket's weights are awaited before any work is done.
func TestGathersOfWeightsOverlapTheNextForward(t *testing.T) {
	plan, err := simulate(t, 2, ddp.WithBucketCap(1000), ddp.WithOptimizer(momentum(t)), ddp.WithSharding(ddp.ShardOptimizer))
	ok(t, err)
	gathers := slices.DeleteFunc(plan.Buckets, func(b ddp.Bucket) bool { return b.Kind != "all-gather" })
	if len(gathers) != 3 || gathers[1].Sunk < 2 || gathers[2].Sunk < 2 {
		t.Errorf("the gathers are %+v", gathers)
	}
}

func TestTraceAndStatsCoverEveryRankAndLane(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		path := filepath.Join(t.TempDir(), "trace.json")
		vm := machine(t, zoo.MLP(sized(group.Rank())), ddp.WithTrace(path), ddp.WithBucketCap(1000))
		train(t, vm, 3)
		stats := vm.Stats()
		if stats.Steps != 3 || stats.Comm <= 0 || stats.Compute <= 0 || stats.Step != stats.Compute+stats.Exposed ||
			!slices.ContainsFunc(stats.Timeline, func(s ddp.Span) bool { return s.Comm }) {
			t.Errorf("the stats are %+v", stats)
		}
		ok(t, vm.Close())
		if group.Rank() != 0 {
			return
		}
		text, err := os.ReadFile(path)
		ok(t, err)
		var trace struct {
			TraceEvents []struct {
				Name, Ph string
				Pid, Tid int
				Ts, Dur  float64
			}
		}
		ok(t, json.Unmarshal(text, &trace))
		counts := map[[2]int]int{}
		for _, e := range trace.TraceEvents {
			if e.Ts < 0 || e.Dur < 0 {
				t.Errorf("the event %+v", e)
			}
			if e.Ph == "X" && (e.Name == "all-reduce bucket 2" || e.Name == "backward matmul l0.w") {
				counts[[2]int{e.Pid, e.Tid}]++
			}
		}
		for _, lane := range [][2]int{{0, 0}, {0, 1}, {1, 0}, {1, 1}} {
			if counts[lane] != 3 {
				t.Errorf("the events by rank and lane are %v, want 3 in each", counts)
			}
		}
	})
}

func TestTracePathIsCheckedAtOnce(t *testing.T) {
	m := zoo.MLP(sized(0))
	_, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithTrace(filepath.Join(t.TempDir(), "absent", "trace.json")))
	wantError(t, err, "absent")
}
