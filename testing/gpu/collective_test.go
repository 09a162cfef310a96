//go:build gpu

package gpu

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// Tests that need more than one rank have Ranks in their names, so that scripts can pick them.

func openRank(t *testing.T, group *allreduce.Group) device.Device {
	return open(t, group.LocalRank(), group.LocalWorldSize())
}

func prepare(t *testing.T, d device.Device, ranks *comm.Comm, collective program.Collective, values ...float32) (device.Kernel, *device.Block, error) {
	block := upload(t, d, values)
	must(t, d.Compute().Synchronize())
	collective.Name = "bucket 0"
	kernel, err := d.Collective(&program.Instr{Op: program.Start, Collective: &collective, Out: operands(floats(len(values)))}, &device.Arg{Block: block}, ranks)
	return kernel, block, err
}

// NCCL itself runs here even on a machine with one GPU.
func TestCommunicatorOfOne(t *testing.T) {
	d := open(t, 0, 1)
	group, err := allreduce.Join(t.Context())
	must(t, err)
	defer group.Close()
	gpu, err := native.OpenGPU(0, 1)
	must(t, err)
	defer gpu.Close()
	stream, err := native.NewStream(true)
	must(t, err)
	defer func() { must(t, stream.Destroy()) }()
	communicator, err := nccl.Join(t.Context(), gpu, handle.Of(group))
	must(t, err)
	defer communicator.Close()

	block := upload(t, d, []float32{1, 2})
	must(t, d.Compute().Synchronize())
	for _, kind := range []comm.Kind{comm.AllReduce, comm.Broadcast, comm.AllGather, comm.ReduceScatter} {
		must(t, communicator.Start(&nccl.Collective{Kind: kind, Op: comm.Mean, Data: native.Vector{Addr: block.Addr, Len: 2}}, stream))
	}
	must(t, native.Point{Stream: stream}.Await(communicator.Err))
	if got := download[float32](t, d, block); !slices.Equal(got, []float32{1, 2}) {
		t.Error(got)
	}
}

func TestRanksRunEveryCollective(t *testing.T) {
	needGPU(t)
	t.Setenv("STANDIN_SCHEDULE", "random")
	ddptest.Run(t, 4, func(t *testing.T, group *allreduce.Group) {
		d, world, r := openRank(t, group), handle.Of(group), float32(group.Rank())
		pair, err := world.Split(t.Context(), group.Rank()%2)
		must(t, err)
		alone, err := world.Split(t.Context(), group.Rank())
		must(t, err)
		for _, c := range []struct {
			ranks      *comm.Comm
			collective program.Collective
			from       int
			want       []float32
		}{
			{world, program.Collective{}, 0, []float32{6, 46, 86, 126}},
			{pair, program.Collective{Mean: true}, 0, []float32{float32(1 + group.Rank()%2), float32(11 + group.Rank()%2)}},
			{world, program.Collective{Kind: program.AllGather}, 0, []float32{0, 11, 22, 33}},
			{world, program.Collective{Kind: program.ReduceScatter, Mean: true}, group.Rank(), []float32{1.5 + 10*r}},
			{alone, program.Collective{Mean: true}, 0, []float32{r, 10 + r}},
		} {
			kernel, block, err := prepare(t, d, c.ranks, c.collective, r, 10+r, 20+r, 30+r)
			must(t, err)
			kernel.Launch(&program.Step{})
			done := newEvent(t, d)
			d.Comm().Record(done)
			d.Compute().Wait(done)
			if got := download[float32](t, d, block)[c.from:][:len(c.want)]; !slices.Equal(got, c.want) {
				t.Errorf("%+v: got %v, want %v", c.collective, got, c.want)
			}
		}
		if onStandIn() && count(communicators) != 2 {
			t.Errorf("%d communicators for two groups", count(communicators))
		}
	})
}

// thirds returns bfloat16 values that differ from rank to rank, and their exact means over three ranks.
func thirds(rank int) (own []uint16, means []float64) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 30_000 {
		three := [3]float32{1 + float32(random.IntN(128))/128, 1 + float32(random.IntN(128))/128, 1 + float32(random.IntN(128))/128}
		own, means = append(own, nearestBFloat(three[rank])), append(means, float64(three[0]+three[1]+three[2])/3)
	}
	return own, means
}

func wantUnbiased(t *testing.T, got []uint16, want []float64) {
	t.Helper()
	bias := 0.0
	for i, bits := range got {
		bias += (float64(math.Float32frombits(uint32(bits)<<16))/want[i] - 1) / float64(len(got))
	}
	if !(math.Abs(bias) < 3e-4) {
		t.Errorf("the means are %.3f%% too large", 100*bias)
	}
}

func TestRanksAverageBFloat16WithoutBias(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		d := openRank(t, group)
		own, want := thirds(group.Rank())
		block, vector := upload(t, d, own), floats(len(own))
		must(t, d.Compute().Synchronize())
		vector.Buffer.DType = prim.BFloat16
		start, _ := program.Exchange(&program.Collective{Mean: true}, vector)
		kernel, err := d.Collective(start, &device.Arg{Block: block}, handle.Of(group))
		must(t, err)
		kernel.Launch(&program.Step{})
		must(t, d.Comm().Synchronize())
		wantUnbiased(t, download[uint16](t, d, block), want)
	})
}

func TestRanksFinishWhatIsInFlightWhenClosing(t *testing.T) {
	needGPU(t)
	t.Setenv("STANDIN_SCHEDULE", "slow-comm")
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		d, step := openRank(t, group), &program.Step{}
		kernel, block, err := prepare(t, d, handle.Of(group), program.Collective{Mean: true}, float32(group.Rank()))
		must(t, err)
		if n := testing.AllocsPerRun(300, func() { kernel.Launch(step) }); n > 0 {
			t.Errorf("%v allocations in a launch", n)
		}
		if group.Rank() == 0 {
			must(t, d.Comm().Synchronize())
			if got := download[float32](t, d, block); got[0] != 0.5 {
				t.Error(got)
			}
		}
		must(t, d.Close())
		if onStandIn() && (count(aborts) != 0 || count(liveObjects) != 0) {
			t.Errorf("%d aborts, and %d objects left", count(aborts), count(liveObjects))
		}
	})
}

func die() {
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}

// stranded has rank 0 start collectives that rank 1 never joins, while the
// ranks do what the test says. It returns rank 0's error.
func stranded(t *testing.T, group *allreduce.Group, meanwhile func()) error {
	d := openRank(t, group)
	kernel, block, err := prepare(t, d, handle.Of(group), program.Collective{}, 1)
	must(t, err)
	update, done := scaling(t, d, &device.Arg{Block: block}, 1, 1), newEvent(t, d)
	kernel.Launch(&program.Step{})
	must(t, d.Comm().Synchronize())
	must(t, group.Barrier(t.Context()))
	meanwhile()
	if group.Rank() == 1 {
		<-handle.Of(group).Done()
		t.SkipNow()
	}
	// Either stream is given more than the driver would queue. The compute
	// stream's launches then block inside the driver, until the watchdog aborts.
	collectives, updates := 2000, 0
	if !strings.HasSuffix(t.Name(), "collectives") {
		collectives, updates = 1, 5000
	}
	for range collectives {
		kernel.Launch(&program.Step{})
	}
	d.Comm().Record(done)
	d.Compute().Wait(done)
	for range updates {
		update.Launch(&program.Step{})
	}
	failure := d.Comm().Synchronize()
	if !errors.Is(d.Compute().Err(), failure) || handle.Of(group).Err() == nil {
		t.Errorf("%v did not fail the compute stream and the group", failure)
	}
	must(t, d.Close())
	if onStandIn() && (count(aborts) != 1 || count(liveObjects) != 0) {
		t.Errorf("%d aborts, and %d objects left", count(aborts), count(liveObjects))
	}
	return failure
}

func TestRanksAbortWhenAPeerIsLost(t *testing.T) {
	for name, c := range map[string]struct {
		leave func(*allreduce.Group)
		want  error
	}{
		"killed":                         {func(*allreduce.Group) { die() }, allreduce.ErrPeerLost},
		"killed before many collectives": {func(*allreduce.Group) { die() }, allreduce.ErrPeerLost},
		"closed":                         {func(group *allreduce.Group) { _ = group.Close() }, allreduce.ErrPeerLost},
		"aborted":                        {func(group *allreduce.Group) { handle.Of(group).Abort(errors.New("bad data")) }, allreduce.ErrAborted},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			unsupervised(t, func(group *allreduce.Group) {
				err := stranded(t, group, func() {
					if group.Rank() == 1 {
						c.leave(group)
					}
				})
				wantError(t, err, "rank 1")
				if !errors.Is(err, c.want) {
					t.Errorf("%v is not %v", err, c.want)
				}
			})
		})
	}
}

func TestRanksAbortAtTheDeadline(t *testing.T) {
	limit := "20s" // a real start-up has the same deadline
	if onStandIn() {
		limit = "2s"
	}
	unsupervised(t, func(group *allreduce.Group) {
		wantError(t, stranded(t, group, func() {}), `all-reduce "bucket 0" has not finished in `+limit, "DDP_NCCL_TIMEOUT")
	}, "DDP_NCCL_TIMEOUT="+limit)
}

func TestRanksNameTheOneThatKeepsThemWaiting(t *testing.T) {
	limit := "40s" // a real start-up has the same deadline
	if onStandIn() {
		limit = "8s"
	}
	unsupervised(t, func(group *allreduce.Group) {
		wantError(t, stranded(t, group, func() {}), "rank 1", `all-reduce "bucket 0"`, "DDP_COLLECTIVE_TIMEOUT")
	}, "DDP_COLLECTIVE_TIMEOUT="+limit)
}

func TestRanksAbortOnAnAsynchronousError(t *testing.T) {
	needStandIn(t)
	unsupervised(t, func(group *allreduce.Group) {
		wantError(t, stranded(t, group, func() {
			if group.Rank() == 0 {
				purego.SyscallN(hook("libnccl.so.2", "standin_fail_network"))
			}
		}), "rank 0", "NCCL", "network error")
	})
}

func TestRanksThatCannotStartSayWhy(t *testing.T) {
	needStandIn(t)
	for name, c := range map[string]struct {
		environment []string
		want        string
	}{
		"one GPU":     {[]string{"STANDIN_GPUS=1", "CUDA_VISIBLE_DEVICES=0", "LOCKSTEP_TEST_SHARE_GPU="}, "a GPU of its own"},
		"bad timeout": {[]string{"DDP_NCCL_TIMEOUT=soon"}, `DDP_NCCL_TIMEOUT is "soon"`},
	} {
		t.Run(name, func(t *testing.T) {
			unsupervised(t, func(group *allreduce.Group) {
				_, _, err := prepare(t, openRank(t, group), handle.Of(group), program.Collective{}, 1)
				wantError(t, err, c.want)
			}, c.environment...)
		})
	}
}
