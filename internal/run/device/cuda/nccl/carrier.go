//go:build gpu && linux && cgo

package nccl

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// Built reports whether this program can use NCCL.
const Built = true

// stageBytes is how much of a Go slice is on the GPU at a time.
const stageBytes = 16 << 20

// carrier runs collectives on host memory, by way of the rank's GPU.
type carrier struct {
	group        *comm.Comm
	gpu          *native.GPU
	communicator *Communicator
	stream       cu.Stream
	pinned       []byte
	stage        cu.DevicePtr
	wide         []float32 // for carryWidened
}

// NewCarrier is a collective of the group.
func NewCarrier(ctx context.Context, group *comm.Comm) (comm.Carrier, error) {
	gpu, err := native.OpenGPU(group.LocalRank(), group.LocalWorldSize())
	if err != nil {
		return nil, err
	}
	c := &carrier{group: group, gpu: gpu}
	if err := c.entered(func() error { return c.open(ctx) }); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *carrier) entered(work func() error) error {
	defer c.gpu.Leave()
	if err := c.gpu.Enter(); err != nil {
		return err
	}
	return work()
}

func (c *carrier) open(ctx context.Context) (err error) {
	c.stream, err = native.NewStream(true)
	if err == nil {
		c.pinned, err = native.AllocPinned(stageBytes)
	}
	if err == nil {
		c.stage, err = cu.MemAlloc(stageBytes)
	}
	if err != nil {
		return err
	}
	c.communicator, err = Join(ctx, c.gpu, c.group)
	return err
}

// Carry runs a collective that has data, and on which all ranks agree.
func (c *carrier) Carry(r *comm.Request) error {
	return c.entered(func() error {
		if err := c.agreeOnTurn(); err != nil {
			return err
		}
		defer releaseTurn()
		if r.Op == comm.Mean && MeanIsBiased(r.Elem.DType(), c.group.WorldSize()) {
			return c.carryWidened(r)
		}
		return c.carry(r)
	})
}

// agreeOnTurn takes the turn on all ranks. A carrier has a thread of its own, so
// ranks cannot tell whether its collective comes before a machine's or after.
// One that kept the turn while a peer's machine had it would deadlock, so all
// let go and try again. That machine may in turn be waiting for a rank that
// waits for this collective, so in the end they leave it to the group's links.
func (c *carrier) agreeOnTurn() error {
	const tries, longestPause = 200, 5 * time.Millisecond
	for try := range tries {
		taken := c.communicator.takeTurn(c.stream)
		all, err := c.group.Unanimous(taken)
		if all && err == nil {
			return nil
		}
		if taken {
			releaseTurn()
		}
		if err != nil {
			return err
		}
		time.Sleep(rand.N(longestPause * time.Duration(try+1) / tries)) // at random, or two carriers would keep meeting
	}
	return comm.ErrDeclined
}

// carryWidened takes the mean of a half type in float32.
func (c *carrier) carryWidened(r *comm.Request) error {
	half, count := r.Elem.DType(), len(r.Data)/r.Elem.Size()
	c.wide = slices.Grow(c.wide[:0], count)
	wide := c.wide[:count]
	widen, narrow := vec.FromBFloat16, vec.ToBFloat16
	if half == prim.Float16 {
		widen, narrow = vec.FromFloat16, vec.ToFloat16
	}
	widen(wide, prim.As[uint16](r.Data))
	if err := c.carry(&comm.Request{Kind: r.Kind, Op: r.Op, Elem: comm.Float32, Data: prim.Bytes(wide), Label: r.Label}); err != nil {
		return err
	}
	result := r.Data
	if r.Kind == comm.ReduceScatter {
		lo, hi := comm.Part(count, c.group.Rank(), c.group.WorldSize())
		wide, result = wide[lo:hi], r.Data[lo*half.Size():hi*half.Size()]
		if r.Own != nil {
			result = r.Own
		}
	}
	narrow(prim.As[uint16](result), wide)
	return nil
}

func (c *carrier) carry(r *comm.Request) error {
	if r.Kind == comm.AllGather || r.Kind == comm.ReduceScatter {
		return c.carryParts(r)
	}
	for rest := r.Data; len(rest) > 0; {
		size := copy(c.pinned, rest)
		if err := c.exchange(r, size); err != nil {
			return err
		}
		rest = rest[copy(rest, c.pinned[:size]):]
	}
	return nil
}

// carryParts gives every rank's part a lane of the stage. NCCL wants the lanes
// equal, so a shorter part is followed by an element that nobody reads.
func (c *carrier) carryParts(r *comm.Request) error {
	self, world, element := c.group.Rank(), c.group.WorldSize(), r.Elem.Size()
	parts, longest := make([][]byte, world), 0
	for rank := range parts {
		lo, hi := comm.Part(len(r.Data)/element, rank, world)
		parts[rank], longest = r.Data[lo*element:hi*element], max(longest, (hi-lo)*element)
	}
	own := parts[self]
	if r.Own != nil {
		own = r.Own
	}
	for done, lane := 0, 0; done < longest; done += lane {
		lane = min(longest-done, stageBytes/world/element*element)
		staged := func(rank int) []byte { return c.pinned[rank*lane:][:lane] }
		left := func(part []byte) []byte { return part[min(done, len(part)):] }
		if r.Kind == comm.AllGather {
			copy(staged(self), left(own))
		} else {
			for rank, part := range parts {
				copy(staged(rank), left(part))
			}
		}
		if err := c.exchange(r, lane*world); err != nil {
			return err
		}
		if r.Kind == comm.ReduceScatter {
			copy(left(own), staged(self))
			continue
		}
		for rank, part := range parts {
			copy(left(part), staged(rank))
		}
	}
	return nil
}

// exchange runs r's collective on the first size bytes of pinned memory.
func (c *carrier) exchange(r *comm.Request, size int) error {
	host := unsafe.Pointer(&c.pinned[0])
	collective := Collective{
		Kind: r.Kind, Root: r.Root, Label: r.Label,
		Data: native.Vector{Addr: uintptr(c.stage), Len: size / r.Elem.Size(), DType: r.Elem.DType()},
	}
	if r.Kind == comm.AllReduce || r.Kind == comm.ReduceScatter {
		collective.Op = r.Op
	}
	err := cu.MemcpyHtoDAsync(c.stage, host, int64(size), c.stream)
	if err == nil {
		err = c.communicator.Start(&collective, c.stream)
	}
	if err == nil {
		err = cu.MemcpyDtoHAsync(host, c.stage, int64(size), c.stream)
	}
	if err == nil {
		err = native.Point{Stream: c.stream}.Await(c.communicator.Err)
	}
	return err
}

// Close frees what the carrier holds. Nothing that fails now affects a result.
func (c *carrier) Close() {
	defer c.gpu.Close()
	_ = c.entered(func() error {
		if c.communicator != nil {
			c.communicator.Close()
		}
		if err := native.Drain(c.stream); err != nil {
			return err
		}
		return errors.Join(cu.MemFree(c.stage), native.FreePinned(c.pinned), native.DestroyStream(&c.stream))
	})
}
