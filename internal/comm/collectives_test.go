package comm_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/x448/float16"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// everyBackend runs body on n ranks over each transport. Those with a plus pretend that pairs of ranks have a host each.
func everyBackend(t *testing.T, n int, body func(t *testing.T, c *comm.Comm)) {
	for _, transport := range []string{"shm", "tcp", "shm+tcp", "mpi", "mpi+shm", "nccl"} {
		if strings.Contains(transport, "+") && n < 3 {
			continue
		}
		t.Run(fmt.Sprintf("%d ranks on %s", n, transport), func(t *testing.T) { over(t, transport, n, body) })
	}
}

func over(t *testing.T, transport string, n int, body func(t *testing.T, c *comm.Comm)) {
	options := []ddptest.Option{ddptest.WithBackend(allreduce.Backend(strings.TrimSuffix(transport, "+shm")))}
	if strings.Contains(transport, "+") {
		options = append(options, ddptest.WithHosts(append(slices.Repeat([]int{2}, n/2), n%2)...))
	}
	if transport == "shm+tcp" {
		options[0] = ddptest.WithBackend(allreduce.Auto)
	}
	if transport == "nccl" && os.Getenv("STANDIN_KERNELS") == "" {
		t.Skip("needs a GPU for each rank, and sums in rank order: the stand-in of testing/gpu/run")
	}
	if strings.Contains(transport, "shm") && !shm.Supported() {
		t.Skip("this system has no shared memory")
	}
	ddptest.Run(t, n, func(t *testing.T, group *allreduce.Group) {
		c := handle.Of(group)
		if c.Transport() != strings.TrimSuffix(transport, "+shm") {
			t.Fatalf("the transport is %s, want %s", c.Transport(), transport)
		}
		body(t, c)
	}, options...)
}

// onHosts runs body on pretended hosts of so many ranks each.
func onHosts(t *testing.T, layout []int, body func(t *testing.T, c *comm.Comm)) {
	ddptest.Run(t, len(route.Hosts(layout...)), func(t *testing.T, group *allreduce.Group) { body(t, handle.Of(group)) }, ddptest.WithHosts(layout...))
}

// trial is a random collective. All ranks draw the same one, and can work out each other's inputs.
type trial struct {
	request comm.Request
	inputs  [][]byte
}

func newTrial(random *rand.Rand, world, maxElements int) *trial {
	tr := &trial{request: comm.Request{Kind: comm.Kind(random.IntN(4)), Elem: comm.Elem(random.IntN(7)), Op: comm.Op(random.IntN(4)), Root: random.IntN(world)}}
	r := &tr.request
	if r.Op == comm.Mean && r.Elem >= comm.Int32 {
		r.Op = comm.Sum
	}
	n := int(math.Pow(float64(maxElements), random.Float64())) - 1
	if random.IntN(4) == 0 {
		n = random.IntN(maxElements)
	}
	for range world {
		input := make([]byte, n*r.Elem.Size())
		for i := range n {
			x := (random.Float64() - 0.5) * float64(int(1)<<(i%9))
			switch r.Elem {
			case comm.Float32:
				prim.As[float32](input)[i] = float32(x)
			case comm.Float64:
				prim.As[float64](input)[i] = x
			case comm.Float16:
				prim.As[uint16](input)[i] = toHalf(float32(x))
			case comm.BFloat16:
				prim.As[uint16](input)[i] = toBrain(float32(x))
			case comm.Int32:
				prim.As[int32](input)[i] = random.Int32() - 1<<30
			case comm.Int64:
				prim.As[int64](input)[i] = random.Int64() - 1<<62
			case comm.Uint8:
				input[i] = byte(random.Uint32())
			}
		}
		tr.inputs = append(tr.inputs, input)
	}
	return tr
}

func toHalf(x float32) uint16   { return float16.Fromfloat32(x).Bits() }
func fromHalf(x uint16) float32 { return float16.Frombits(x).Float32() }
func fromBrain(x uint16) float32 {
	return math.Float32frombits(uint32(x) << 16)
}

func toBrain(x float32) uint16 {
	bits := math.Float32bits(x)
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

func same[T any](x T) T { return x }

// naive reduces one element at a time, in rank order.
func naive[Stored prim.Element, T float32 | float64 | int32 | int64 | uint8](inputs [][]byte, op comm.Op, widen func(Stored) T, narrow func(T) Stored) []byte {
	var views [][]Stored
	for _, input := range inputs {
		views = append(views, prim.As[Stored](input))
	}
	out := make([]Stored, len(views[0]))
	for i := range out {
		total := widen(views[0][i])
		for _, view := range views[1:] {
			switch x := widen(view[i]); op {
			case comm.Max:
				total = max(total, x)
			case comm.Min:
				total = min(total, x)
			default:
				total += x
			}
		}
		if op == comm.Mean {
			total *= 1 / T(len(inputs))
		}
		out[i] = narrow(total)
	}
	return prim.Bytes(out)
}

func (tr *trial) part(rank int) (lo, hi int) {
	size := tr.request.Elem.Size()
	lo, hi = comm.Part(len(tr.inputs[0])/size, rank, len(tr.inputs))
	return lo * size, hi * size
}

func (tr *trial) want() []byte {
	r := &tr.request
	switch {
	case r.Kind == comm.Broadcast:
		return tr.inputs[r.Root]
	case r.Kind == comm.AllGather:
		var want []byte
		for rank, input := range tr.inputs {
			lo, hi := tr.part(rank)
			want = append(want, input[lo:hi]...)
		}
		return want
	case r.Elem == comm.Float32:
		return naive(tr.inputs, r.Op, same[float32], same[float32])
	case r.Elem == comm.Float64:
		return naive(tr.inputs, r.Op, same[float64], same[float64])
	case r.Elem == comm.Float16:
		return naive(tr.inputs, r.Op, fromHalf, toHalf)
	case r.Elem == comm.BFloat16:
		return naive(tr.inputs, r.Op, fromBrain, toBrain)
	case r.Elem == comm.Int32:
		return naive(tr.inputs, r.Op, same[int32], same[int32])
	case r.Elem == comm.Int64:
		return naive(tr.inputs, r.Op, same[int64], same[int64])
	}
	return naive(tr.inputs, r.Op, same[uint8], same[uint8])
}

func (tr *trial) check(t *testing.T, rank int) {
	t.Helper()
	r := &tr.request
	got, want := r.Data, tr.want()
	if r.Kind == comm.ReduceScatter {
		lo, hi := tr.part(rank)
		got, want = got[lo:hi], want[lo:hi]
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("%v (%v, root %d) of %d bytes of %v differs from the naive result", r.Kind, r.Op, r.Root, len(r.Data), r.Elem)
	}
	if r.Began.IsZero() || r.Ended.Before(r.Began) {
		t.Fatalf("it began at %v and ended at %v", r.Began, r.Ended)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// runTrials queues batches of random collectives, on memory that each rank
// chooses for itself to be shared or not, and waits for them in any order.
func runTrials(t *testing.T, c *comm.Comm, seed uint64, batches, maxElements int) {
	const batch = 6
	stride := maxElements * 8
	shared, release, err := c.Share(t.Context(), batch*stride+64)
	must(t, err)
	defer release()
	common, own := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, uint64(1+c.Rank())))
	for range batches {
		trials := make([]*trial, 1+common.IntN(batch))
		for i := range trials {
			trials[i] = newTrial(common, c.WorldSize(), maxElements)
		}
		for i, tr := range trials {
			input := tr.inputs[c.Rank()]
			tr.request.Data = slices.Clone(input)
			if own.IntN(2) == 0 {
				tr.request.Data = shared[i*stride+8*own.IntN(2):][:len(input)]
				copy(tr.request.Data, input)
			}
			c.Start(&tr.request)
		}
		for _, i := range own.Perm(len(trials)) {
			must(t, c.Wait(t.Context(), &trials[i].request))
		}
		for _, tr := range trials {
			tr.check(t, c.Rank())
		}
	}
}

func TestCollectivesMatchTheNaiveOnesBitForBit(t *testing.T) {
	for _, n := range []int{2, 3, 4} {
		everyBackend(t, n, func(t *testing.T, c *comm.Comm) { runTrials(t, c, uint64(n), 14, 80_000) })
	}
}

// These outgrow the rings and the sockets' buffers, so every stage has to wait for another.
func TestLargeCollectives(t *testing.T) {
	everyBackend(t, 3, func(t *testing.T, c *comm.Comm) {
		const n = 3_000_002
		data := make([]int32, n)
		for kind := range comm.Barrier {
			for i := range data {
				data[i] = int32(i * (c.Rank() + 1))
			}
			must(t, c.Do(t.Context(), &comm.Request{Kind: kind, Elem: comm.Int32, Root: 1, Data: prim.Bytes(data)}))
			for owner := range 3 {
				factor := map[comm.Kind]int{comm.AllReduce: 6, comm.ReduceScatter: 6, comm.Broadcast: 2, comm.AllGather: owner + 1}[kind]
				lo, hi := comm.Part(n, owner, 3)
				for i := lo; i < hi && (kind != comm.ReduceScatter || owner == c.Rank()); i++ {
					if data[i] != int32(i*factor) {
						t.Fatalf("%v: element %d is %d, want %d", kind, i, data[i], i*factor)
					}
				}
			}
		}
	})
}

func TestManyRanks(t *testing.T) {
	body := func(t *testing.T, c *comm.Comm) { runTrials(t, c, 7, 3, 4_000) }
	t.Run("32 on one host", func(t *testing.T) { over(t, "shm", 32, body) })
	for _, layout := range [][]int{{1, 1}, {2, 2, 2, 2}, {3, 1, 5}, {10, 2}} {
		t.Run(fmt.Sprint("hosts of ", layout), func(t *testing.T) {
			onHosts(t, layout, func(t *testing.T, c *comm.Comm) { runTrials(t, c, 7, 5, 40_000) })
		})
	}
}
