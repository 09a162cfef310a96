package ddp_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// wantSameTraining trains a model under two lists of options, and then swaps their checkpoints and trains on.
func wantSameTraining(t *testing.T, build func() *zoo.Model, plainOpts, otherOpts func(*zoo.Model) []ddp.Option) {
	t.Helper()
	plain, other := build(), build()
	var runs [2]checkpoint.Run
	for i, m := range []*zoo.Model{plain, other} {
		optimizer := momentum(t)
		opts := []func(*zoo.Model) []ddp.Option{plainOpts, otherOpts}[i](m)
		vm := machine(t, m, append(opts, ddp.WithOptimizer(optimizer), ddp.WithClipNorm(0.5), quickLink)...)
		runs[i] = checkpoint.Run{Machine: vm, Optimizer: optimizer}
		train(t, vm, 3)
		ok(t, vm.Evaluate())
		ok(t, vm.CheckReplicas())
	}
	wantClose(t, append(other.Params, other.Loss), append(plain.Params, plain.Loss), 0)

	path := filepath.Join(t.TempDir(), "step.safetensors")
	for _, pair := range [][2]checkpoint.Run{{runs[0], runs[1]}, {runs[1], runs[0]}} {
		train(t, pair[0].Machine, 1)
		ok(t, checkpoint.Save(path, pair[0], nil))
		_, err := checkpoint.Load(path, pair[1])
		ok(t, err)
		train(t, runs[0].Machine, 1)
		train(t, runs[1].Machine, 1)
		wantClose(t, other.Params, plain.Params, 0)
	}
}

func TestHybridShardingChangesNoBit(t *testing.T) {
	ddptest.Run(t, 4, func(t *testing.T, group *allreduce.Group) {
		build := func() *zoo.Model { return zoo.MLP(sized(group.Rank())) }
		for _, sharding := range []ddp.Sharding{ddp.ShardOptimizer, ddp.ShardParams} {
			wantSameTraining(t, build, func(*zoo.Model) []ddp.Option { return nil },
				func(*zoo.Model) []ddp.Option {
					return []ddp.Option{ddp.WithSharding(sharding), ddp.WithHybridSharding()}
				})
		}
		// With measured links, though one host has nobody to measure them with.
		m := build()
		plan := machine(t, m, ddp.WithOptimizer(momentum(t)), ddp.WithSharding(ddp.ShardParams), ddp.WithHybridSharding()).Plan()
		if plan.Hosts != 2 || slices.ContainsFunc(plan.Buckets, func(b ddp.Bucket) bool { return b.Kind == "reduce-scatter" }) {
			t.Errorf("the plan is\n%v", plan)
		}
		m = build()
		_, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithOptimizer(momentum(t)),
			ddp.WithSharding(ddp.ShardParams), ddp.WithHybridSharding(), ddp.WithTensorParallel(2, withSuffix(m, "l0.w"), nil))
		wantError(t, err, "partners 2 and 3 are on different hosts")
	}, ddptest.WithHosts(3, 1))
}

func TestShardingChangesNoBitOfTensorParallelism(t *testing.T) {
	for _, hosts := range [][]int{{2, 2}, {4, 2}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			ddptest.Run(t, hosts[0]+hosts[1], func(t *testing.T, group *allreduce.Group) {
				build := func() *zoo.Model { return zoo.MLP(sized(group.Rank() / 2)) }
				divided := func(opts ...ddp.Option) func(*zoo.Model) []ddp.Option {
					return func(m *zoo.Model) []ddp.Option {
						return append(opts, ddp.WithTensorParallel(2, withSuffix(m, "l0.w"), withSuffix(m, "l1.w")))
					}
				}
				for _, sharding := range []ddp.Sharding{ddp.ShardOptimizer, ddp.ShardParams} {
					opts := []ddp.Option{ddp.WithSharding(sharding)}
					if hosts[0] != hosts[1] {
						opts = append(opts, ddp.WithHybridSharding())
					}
					wantSameTraining(t, build, divided(), divided(opts...))
				}
			}, ddptest.WithHosts(hosts...))
		})
	}
}

func TestHybridShardingNeedsSharding(t *testing.T) {
	_, err := simulate(t, 2, ddp.WithHybridSharding())
	wantError(t, err, "WithHybridSharding needs WithSharding")
}
