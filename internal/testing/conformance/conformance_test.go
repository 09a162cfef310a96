package conformance

import (
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// A cap this small cuts even these models into many buckets.
func newMachine(g *G.ExprGraph, params G.Nodes) (G.VM, error) {
	return ddp.NewMachine(g, params, ddp.WithBucketCap(256))
}

func TestOneRank(t *testing.T) {
	for _, c := range append(Ops(), Models()...) {
		t.Run(c.String(), func(t *testing.T) {
			if err := c.Check(0, 1, newMachine); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestThreeRanks(t *testing.T) {
	ddptest.Run(t, MaxWorld, func(t *testing.T, group *allreduce.Group) {
		for _, c := range Models() {
			if err := c.Check(group.Rank(), MaxWorld, newMachine); err != nil {
				t.Errorf("%v: %v", c, err)
			}
		}
	})
}
