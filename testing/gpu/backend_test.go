//go:build gpu

package gpu

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// On the stand-in, testing/gpu/run also puts allreduce.NCCL through the tests
// of package comm.

func overNCCL(t *testing.T, body func(*testing.T, *allreduce.Group)) {
	needGPU(t)
	ddptest.Run(t, 2, body, ddptest.WithBackend(allreduce.NCCL))
}

func TestRanksSendSlicesThroughNCCL(t *testing.T) {
	overNCCL(t, func(t *testing.T, group *allreduce.Group) {
		data := make([]float32, 5_000_001) // more than is staged at once
		for i := range data {
			data[i] = float32(i % 1000 * (1 + group.Rank()))
		}
		must(t, allreduce.AllReduce(t.Context(), group, data, allreduce.Mean))
		for i, x := range data {
			if x != 1.5*float32(i%1000) {
				t.Fatalf("element %d is %v", i, x)
			}
		}
		if group.Transport() != "nccl" || onStandIn() && count(bytesUp) < 4*len(data) {
			t.Errorf("the data went by %s, and not through the GPU", group.Transport())
		}
		recipe{name: "over NCCL", model: "mlp"}.compare(t, group)
		must(t, group.Close())
		if onStandIn() && count(liveObjects) != 0 {
			t.Errorf("%d objects are left in the driver", count(liveObjects))
		}
	})
}

// The stand-in ends the process if two communicators are ever at work together.
func TestRanksSendSlicesWhileAMachineTrains(t *testing.T) {
	t.Setenv("STANDIN_SCHEDULE", "slow-comm")
	overNCCL(t, func(t *testing.T, group *allreduce.Group) {
		d, world := openRank(t, group), handle.Of(group)
		kernel, block, err := prepare(t, d, world.ForMachine(), program.Collective{Mean: true}, float32(group.Rank()))
		must(t, err)
		for round := range 12 {
			sum := []float32{float32(round + group.Rank())}
			request := &comm.Request{Kind: comm.AllReduce, Elem: comm.Float32, Data: prim.Bytes(sum)}
			// In the last round, rank 0's machine waits for rank 1, which waits for the slice.
			switch last := round == 11; {
			case last && group.Rank() == 0:
				kernel.Launch(&program.Step{})
				world.Start(request)
			case last:
				must(t, world.Do(t.Context(), request))
				kernel.Launch(&program.Step{})
			default:
				world.Start(request)
				time.Sleep(time.Duration((round+group.Rank())%3) * time.Millisecond)
				for range 5 {
					kernel.Launch(&program.Step{})
				}
			}
			must(t, errors.Join(world.Wait(t.Context(), request), d.Comm().Synchronize()))
			if mean := download[float32](t, d, block)[0]; sum[0] != float32(2*round+1) || mean != 0.5 {
				t.Fatalf("round %d: the sum is %v and the mean %v", round, sum[0], mean)
			}
		}
	})
}

func TestRanksAverageSlicesOfBFloat16WithoutBias(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		own, want := thirds(group.Rank())
		must(t, handle.Of(group).Do(t.Context(), &comm.Request{Kind: comm.AllReduce, Op: comm.Mean, Elem: comm.BFloat16, Data: prim.Bytes(own)}))
		wantUnbiased(t, own, want)
	}, ddptest.WithBackend(allreduce.NCCL))
}

func TestRanksThatDisagreeNeverReachNCCL(t *testing.T) {
	overNCCL(t, func(t *testing.T, group *allreduce.Group) {
		err := allreduce.AllReduce(t.Context(), group, make([]float32, 10+group.Rank()), allreduce.Sum)
		wantError(t, err, "of 10 float32", "of 11 float32")
		if !errors.Is(err, allreduce.ErrMismatch) {
			t.Errorf("%v is not %v", err, allreduce.ErrMismatch)
		}
	})
}

func TestRanksGiveUpOnNCCLWhenAContextEnds(t *testing.T) {
	overNCCL(t, func(t *testing.T, group *allreduce.Group) {
		ctx, data := t.Context(), make([]float32, 1<<20)
		if group.Rank() == 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
		}
		var err error
		for err == nil {
			err = allreduce.AllReduce(ctx, group, data, allreduce.Sum)
		}
		wantError(t, err, "rank 0", "deadline exceeded")
	})
}

func TestRanksOfAnNCCLGroupNoticeADeath(t *testing.T) {
	unsupervised(t, func(group *allreduce.Group) {
		if group.Rank() == 1 {
			time.AfterFunc(100*time.Millisecond, die)
		}
		var err error
		for data := make([]float32, 1<<20); err == nil; {
			err = allreduce.AllReduce(t.Context(), group, data, allreduce.Sum)
		}
		wantError(t, err, "rank 1")
		if !errors.Is(err, allreduce.ErrPeerLost) {
			t.Errorf("%v is not %v", err, allreduce.ErrPeerLost)
		}
	}, "DDP_BACKEND=nccl")
}

func TestRanksWithoutAGPUEachCannotJoin(t *testing.T) {
	needStandIn(t)
	t.Setenv("STANDIN_GPUS", "1")
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		_, err := allreduce.Join(t.Context(), allreduce.WithBackend(allreduce.NCCL))
		wantError(t, err, "2 ranks on this host need a GPU each")
	})
}
