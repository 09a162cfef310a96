package schedule

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// limitGathers holds each gather of sharded weights back until fewer than limit
// earlier ones are alive. It waits for the oldest free that makes room, never
// for all. The gathers that the limit admits are added to the memory allowed,
// as is one reduce-scatter's input, since without them nothing could overlap.
func (s *scheduler) limitGathers(limit int) {
	var frees []int // the last use of each gather so far, in order
	largest, total, scattered := 0, 0, 0
	for _, in := range s.program {
		if in.Op != program.Start || in.Out[0].Buffer.Class != program.Temp {
			continue
		}
		// Where sharding stays within hosts, a bucket of gradients is all-reduced in every run instead.
		if kind := in.Collective.Kind; kind == program.ReduceScatter || kind == program.AllReduce && in.Phase == program.Always {
			scattered = max(scattered, cost.Bytes(in))
		}
		if !in.Collective.Limited {
			continue
		}
		largest, total = max(largest, cost.Bytes(in)), total+cost.Bytes(in)
		if limit > 0 && len(frees) >= limit {
			// If the model itself needs more at once, the gather stays where it is needed.
			free := min(frees[len(frees)-limit], s.lives[in.Out[0].Buffer].First-1)
			s.connect(free, s.lives[in.Out[0].Buffer].First, LimitRate, ordering)
		}
		last := s.lives[in.Out[0].Buffer].Last
		at, _ := slices.BinarySearch(frees, last)
		frees = slices.Insert(frees, at, last)
	}
	if total == 0 {
		return
	}
	s.prefetch, s.backlog = total, scattered
	if limit > 0 {
		s.prefetch = min(total, limit*largest)
	}
}
