package benchmark

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/allreduce"
)

const allReduceWarmup = 3

// Keep in step with bench/mpi_allreduce.c.
var allReduceCases = []struct{ bytes, calls int }{{4 << 10, 500}, {256 << 10, 200}, {1 << 20, 100}, {25 << 20, 20}, {100 << 20, 10}}

// AllReduceResult is the time of one size. Each sample is the slowest rank's.
type AllReduceResult struct {
	Transport string  `json:"transport"`
	World     int     `json:"world"`
	Bytes     int     `json:"bytes"`
	MedianUS  float64 `json:"median_us"`
	MinUS     float64 `json:"min_us"`
}

// AllReduce times an in-place float32 sum of an ordinary slice, each call
// after a barrier, and reports each size as it ends. It is collective.
func AllReduce(group *allreduce.Group, report func(AllReduceResult) error) error {
	for _, c := range allReduceCases {
		nanos, err := timeAllReduce(group, c.bytes, c.calls)
		if err != nil {
			return err
		}
		result := AllReduceResult{group.Transport(), group.WorldSize(), c.bytes, float64(median(nanos)) / 1e3, float64(slices.Min(nanos)) / 1e3}
		if err := report(result); err != nil {
			return err
		}
	}
	return nil
}

func timeAllReduce(group *allreduce.Group, bytes, calls int) ([]int64, error) {
	ctx, world := context.Background(), group.WorldSize()
	values, nanos := make([]float32, bytes/4), make([]int64, allReduceWarmup+calls)
	own := float32(group.Rank() + 1)
	for call := range nanos {
		for i := range values {
			values[i] = own
		}
		if err := group.Barrier(ctx); err != nil {
			return nil, err
		}
		began := time.Now()
		if err := allreduce.AllReduce(ctx, group, values, allreduce.Sum); err != nil {
			return nil, err
		}
		nanos[call] = time.Since(began).Nanoseconds()
	}
	want := float32(world * (world + 1) / 2)
	if wrong := slices.IndexFunc(values, func(value float32) bool { return value != want }); wrong >= 0 {
		return nil, fmt.Errorf("element %d of %d sums to %v, not %v", wrong, len(values), values[wrong], want)
	}
	nanos = nanos[allReduceWarmup:]
	return nanos, allreduce.AllReduce(ctx, group, nanos, allreduce.Max)
}
