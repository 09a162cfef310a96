package comm

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/prim"
)

// trickle is a stream with little room, that moves a random number of bytes at a time.
type trickle struct {
	out, in *[]byte
	random  *rand.Rand
	sent    *int
}

func (s *trickle) Send(head, body []byte) (int, error) {
	const room = 3000
	piece := make([]byte, s.random.IntN(room-len(*s.out)+1))
	n := link.Gather(piece, head, body, 0)
	*s.out = append(*s.out, piece[:n]...)
	*s.sent += n
	return n, nil
}

func (s *trickle) Peek(want int) ([]byte, error) { return (*s.in)[:min(want, len(*s.in))], nil }
func (s *trickle) Discard(n int)                 { *s.in = (*s.in)[n:] }
func (s *trickle) Read(p []byte) (int, error)    { return link.ReadByPeek(s, p) }

// simulate joins exchanges by trickles, and counts the bytes that each sends.
func simulate(world int, random *rand.Rand) ([]*exchange, []int) {
	pipes, sent := make([][2][]byte, world*world), make([]int, world)
	exchanges := make([]*exchange, world)
	for rank := range world {
		var peers []*peer
		for other := range world {
			if out, in := &pipes[rank*world+other], &pipes[other*world+rank]; other != rank {
				peers = append(peers, &peer{
					rank: other, jobRank: other,
					scatter: &trickle{&out[0], &in[0], random, &sent[rank]}, gather: &trickle{&out[1], &in[1], random, &sent[rank]},
				})
			}
		}
		exchanges[rank] = newExchange(rank, rank, peers)
	}
	return exchanges, sent
}

// runAll steps the ranks in random order. Each starts up to ahead[rank] requests before the oldest has finished.
func runAll(t *testing.T, exchanges []*exchange, requests [][]*Request, ahead []uint64, random *rand.Rand) {
	for idle := 0; slices.ContainsFunc(exchanges, func(x *exchange) bool { return int(x.retired) < len(requests[x.rank]) }); idle++ {
		x := exchanges[random.IntN(len(exchanges))]
		if int(x.admitted) < len(requests[x.rank]) && x.admitted-x.retired < ahead[x.rank] {
			x.admit(requests[x.rank][x.admitted])
		}
		if x.step() {
			idle = 0
		}
		for x.oldestIsComplete() {
			x.retire(time.Time{})
		}
		if x.odd != nil || idle > 1000 {
			t.Fatalf("rank %d is stuck at request %d", x.rank, x.retired)
		}
	}
}

func TestExchangeUnderRandomSchedules(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		world := 2 + random.IntN(4)
		exchanges, _ := simulate(world, random)
		requests, ahead := make([][]*Request, world), make([]uint64, world)
		for range 6 {
			kind, root, n := Kind(random.IntN(4)), random.IntN(world), random.IntN([]int{4, 500, 20_000}[random.IntN(3)])
			for rank := range world {
				data := make([]int64, n)
				for i := range data {
					data[i] = int64(i+1) << (8 * rank)
				}
				requests[rank] = append(requests[rank], &Request{Kind: kind, Elem: Int64, Root: root, Data: prim.Bytes(data)})
				ahead[rank] = 1 + random.Uint64N(4)
			}
		}
		runAll(t, exchanges, requests, ahead, random)
		for rank := range world {
			for _, r := range requests[rank] {
				data := prim.As[int64](r.Data)
				for owner := range world {
					factor := map[Kind]int64{Broadcast: 1 << (8 * r.Root), AllGather: 1 << (8 * owner)}[r.Kind]
					if r.Kind.reduces() {
						factor = (1<<(8*world) - 1) / 255
					}
					lo, hi := Part(len(data), owner, world)
					for i := lo; i < hi && (r.Kind != ReduceScatter || owner == rank); i++ {
						if data[i] != int64(i+1)*factor {
							t.Fatalf("seed %d, rank %d of %d, %v of %d: element %d is %#x", seed, rank, world, r.Kind, len(data), i, data[i])
						}
					}
				}
			}
		}
	}
}

// The table in docs/collectives.md.
func TestWireBytes(t *testing.T) {
	// A quarter of uneven is no multiple of 64: cut there, parts have 99,968 and 100,032 bytes.
	const world, large, uneven, small = 4, 640_000, 400_000, 400
	for _, c := range []struct {
		kind   Kind
		size   int
		byRank []int
	}{
		{AllReduce, large, []int{960_000, 960_000, 960_000, 960_000}},
		{Broadcast, large, []int{960_000, 320_000, 320_000, 320_000}},
		{AllReduce, uneven, []int{599_936, 600_064, 599_936, 600_064}},
		{Broadcast, uneven, []int{599_936, 200_064, 199_936, 200_064}},
		{ReduceScatter, uneven, []int{300_000, 300_000, 300_000, 300_000}},
		{AllGather, uneven, []int{300_000, 300_000, 300_000, 300_000}},
		{AllReduce, small, []int{1200, 1200, 1200, 1200}},
		{Broadcast, small, []int{1200, 0, 0, 0}},
		{Barrier, 0, []int{0, 0, 0, 0}},
	} {
		random := rand.New(rand.NewPCG(1, 0))
		exchanges, sent := simulate(world, random)
		requests := make([][]*Request, world)
		for rank := range requests {
			requests[rank] = []*Request{{Kind: c.kind, Data: make([]byte, c.size)}}
		}
		runAll(t, exchanges, requests, []uint64{1, 1, 1, 1}, random)
		for rank := range sent {
			sent[rank] -= (world - 1) * headerSize
		}
		if !slices.Equal(sent, c.byRank) {
			t.Errorf("%v of %d bytes sent %v besides headers, want %v", c.kind, c.size, sent, c.byRank)
		}
	}
}

// FuzzHeader gives a rank arbitrary bytes in place of its peer's header.
func FuzzHeader(f *testing.F) {
	request := func() *Request { return &Request{Kind: AllReduce, Data: make([]byte, 2*directLimit)} }
	valid := header{signature: signatureOf(request(), 0)}
	for _, h := range []header{valid, {signature: valid.signature, share: 1, offset: 1 << 63}, {signature: signature{kind: 200, elem: 200}}} {
		var encoded [headerSize]byte
		h.encode(&encoded)
		f.Add(encoded[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		exchanges, _ := simulate(2, rand.New(rand.NewPCG(1, 0)))
		x, p := exchanges[0], exchanges[0].peers[0]
		x.admit(request())
		p.sharesMemory, x.shares = true, shareTable{{id: 1, views: [][]byte{nil, make([]byte, 3*directLimit)}}}
		*p.scatter.(*trickle).in = data
		x.step()
		switch {
		case x.odd != nil:
			if failure := x.mismatch(); failure.Rank != 1 {
				t.Fatalf("blamed rank %d: %v", failure.Rank, failure)
			}
		case p.heard && p.header.signature != valid.signature:
			t.Fatalf("accepted %v", &p.header)
		}
	})
}
