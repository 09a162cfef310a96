package agree_test

import (
	"fmt"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func TestRanksComeToOneView(t *testing.T) {
	// Of 18 ranks, the sample leaves out ranks 8 and 17.
	for world, wantMedian := range map[int]float64{3: 1, 18: 8} {
		t.Run(fmt.Sprint(world, " ranks"), func(t *testing.T) {
			ddptest.Run(t, world, func(t *testing.T, group *allreduce.Group) {
				c, rank := handle.Of(group), float64(group.Rank())
				rising, falling := rank, -2*rank
				if err := agree.Medians(c, "", &rising, &falling); err != nil || rising != wantMedian || falling != -2*wantMedian {
					t.Errorf("the medians are %v and %v, with %v", rising, falling, err)
				}
				if largest, err := agree.Largest(c, "", -1-rank); err != nil || largest != -1 {
					t.Errorf("the largest is %v, with %v", largest, err)
				}
				for odd := range 4 {
					facts := []string{"a weight", "a bias"}
					if odd > 0 && group.Rank() == odd {
						facts[1] = "no bias"
					}
					d, err := agree.Compare(c, "", facts, nil)
					if differs := odd > 0 && odd < world; err != nil || (d != nil) != differs || differs && *d != (agree.Difference{Rank: odd, Index: 1, Theirs: "no bias", RankZero: "a bias"}) {
						t.Errorf("with rank %d at odds, got %v and %v", odd, d, err)
					}
				}
			})
		})
	}
}
