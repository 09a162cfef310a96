package comm

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// trickle is a stream with little room, that moves a random number of bytes at a time.
type trickle struct {
	out, in *[]byte
	room    int
	random  *rand.Rand
	sent    *int
}

func (s *trickle) Send(head, body []byte) (int, error) {
	n := min(len(head)+len(body), s.room-len(*s.out))
	if n > 0 && s.random.IntN(2) == 0 {
		n = 1 + s.random.IntN(n)
	}
	*s.out = append(append(*s.out, head[:min(n, len(head))]...), body[:max(n-len(head), 0)]...)
	*s.sent += n
	return n, nil
}

func (s *trickle) Peek(want int) ([]byte, error) { return (*s.in)[:min(want, len(*s.in))], nil }
func (s *trickle) Discard(n int)                 { *s.in = (*s.in)[n:] }
func (s *trickle) Read(p []byte) (int, error)    { return link.ReadByPeek(s, p) }

// simulation is ranks in one process, joined by trickles.
type simulation struct {
	exchanges []*exchange
	requests  [][]*Request // by rank
	sent      []int        // by rank
	random    *rand.Rand
}

func simulate(hosts []int, room int, random *rand.Rand) *simulation {
	world, topology := len(hosts), route.NewTopology(hosts)
	s := &simulation{requests: make([][]*Request, world), sent: make([]int, world), random: random}
	pipes := map[[3]int]*[]byte{}
	pipe := func(from, to, stream int) *[]byte {
		key := [3]int{from, to, stream}
		if pipes[key] == nil {
			pipes[key] = new([]byte)
		}
		return pipes[key]
	}
	members := allRanks(world)
	for rank := range world {
		peers := newPeers(topology, rank, members)
		for _, p := range peers {
			p.scatter = &trickle{pipe(rank, p.rank, 0), pipe(p.rank, rank, 0), room, random, &s.sent[rank]}
			p.gather = &trickle{pipe(rank, p.rank, 1), pipe(p.rank, rank, 1), room, random, &s.sent[rank]}
		}
		s.exchanges = append(s.exchanges, newExchange(topology, rank, members, peers))
	}
	return s
}

// run steps the ranks in random order, each of which starts up to a few requests
// ahead, until none can move. It returns the ranks that have finished.
func (s *simulation) run() (finished int) {
	ahead := make([]uint64, len(s.exchanges))
	for rank := range ahead {
		ahead[rank] = 1 + s.random.Uint64N(4)
	}
	for moved := true; moved; {
		moved = false
		for _, rank := range s.random.Perm(len(s.exchanges)) {
			x := s.exchanges[rank]
			for range 1 + s.random.IntN(4) {
				if int(x.admitted) < len(s.requests[rank]) && x.admitted-x.retired < ahead[rank] {
					x.admit(s.requests[rank][x.admitted])
				}
				moved = x.step() || moved
				for x.oldestIsComplete() {
					x.retire(time.Time{})
				}
			}
		}
	}
	for rank, x := range s.exchanges {
		if int(x.retired) == len(s.requests[rank]) {
			finished++
		}
	}
	return finished
}

// add gives every rank a request of n random numbers, whose sum depends on its
// order. It returns a check of the results against a plain loop over the ranks.
func (s *simulation) add(kind Kind, elem Elem, n int) (check func() error) {
	world := len(s.exchanges)
	root, apart := s.random.IntN(world), s.random.IntN(2) == 0
	encode := func(values []float32) []byte {
		if elem == Float32 {
			return prim.Bytes(slices.Clone(values))
		}
		halves := make([]uint16, n)
		vec.ToBFloat16(halves, values)
		return prim.Bytes(halves)
	}
	pool, values, sum := make([]float32, n+world), make([]float32, n), make([]float32, n)
	for i := range pool {
		pool[i] = s.random.Float32()*float32(int(1)<<(i%11)) - 3
	}
	want, requests := make([]byte, n*elem.Size()), make([]*Request, world)
	for rank := range requests {
		r := &Request{Kind: kind, Op: Mean, Elem: elem, Root: root, Data: encode(pool[rank:][:n])}
		copy(values, pool[rank:])
		if elem == BFloat16 {
			vec.FromBFloat16(values, prim.As[uint16](r.Data))
		}
		for i, value := range values {
			sum[i] += value
		}
		lo, _ := r.call().Parts(rank, rank+1, world)
		switch {
		case kind == AllGather:
			copy(want[lo:], r.part(rank, world))
		case kind == Broadcast && rank == root:
			copy(want, r.Data)
		case kind == ReduceScatter && apart:
			r.Own = make([]byte, len(r.part(rank, world)))
		}
		requests[rank], s.requests[rank] = r, append(s.requests[rank], r)
	}
	if kind.Reduces() {
		for i := range sum {
			sum[i] *= 1 / float32(world)
		}
		want = encode(sum)
	}
	return func() error {
		for rank, r := range requests {
			got, want := r.Data, want
			if kind == ReduceScatter {
				lo, hi := r.call().Parts(rank, rank+1, world)
				got, want = got[lo:hi], want[lo:hi]
			}
			if r.Own != nil {
				got = r.Own
			}
			if !bytes.Equal(got, want) || r.Own != nil && !bytes.Equal(r.Data, encode(pool[rank:][:n])) {
				return fmt.Errorf("%v of %d %v from root %d is wrong on rank %d", kind, n, elem, root, rank)
			}
		}
		return nil
	}
}

func (s *simulation) runAndCheck(t *testing.T, what string, checks []func() error) {
	t.Helper()
	if finished := s.run(); finished < len(s.exchanges) {
		t.Fatalf("%s: only %d ranks finished", what, finished)
	}
	for _, check := range checks {
		if err := check(); err != nil {
			t.Fatalf("%s: %v", what, err)
		}
	}
}

func randomHosts(random *rand.Rand) []int {
	layout := make([]int, 1+random.IntN(5))
	for i := range layout {
		layout[i] = 1 + random.IntN([]int{1, 3, 5, 20}[random.IntN(4)])
	}
	hosts := append(route.Hosts(layout...), len(layout)-random.IntN(2))
	if random.IntN(5) == 0 {
		random.Shuffle(len(hosts), func(a, b int) { hosts[a], hosts[b] = hosts[b], hosts[a] })
	}
	return hosts
}

func TestEveryPlacementGivesTheSumInRankOrder(t *testing.T) {
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		hosts := randomHosts(random)
		s := simulate(hosts, []int{300, 5000}[random.IntN(2)], random)
		var checks []func() error
		for range 5 {
			n := random.IntN([]int{4, 500, 10_000, 40_000}[random.IntN(4)])
			checks = append(checks, s.add(Kind(random.IntN(4)), []Elem{Float32, BFloat16}[random.IntN(2)], n))
		}
		s.runAndCheck(t, fmt.Sprint("seed ", seed, ", hosts ", hosts), checks)
	}
}

func TestAThousandRanks(t *testing.T) {
	for name, layout := range map[string][]int{
		"64 hosts of 16": slices.Repeat([]int{16}, 64),
		"uneven hosts":   slices.Repeat([]int{1, 100, 7, 20}, 8),
	} {
		s := simulate(route.Hosts(layout...), 20_000, rand.New(rand.NewPCG(1, 0)))
		var checks []func() error
		for kind := range Barrier {
			checks = append(checks, s.add(kind, Float32, 3))
			if kind == AllReduce || os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
				checks = append(checks, s.add(kind, Float32, 17_000))
			}
		}
		s.runAndCheck(t, name, checks)
	}
}

// A rank that is absent or at odds must keep every rank from finishing, and the latter must be noticed.
func TestNoRankFinishesUnlessAllAgree(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 1))
		hosts := randomHosts(random)
		s, odd := simulate(hosts, 5000, random), random.IntN(len(hosts))
		draw := func() *Request {
			return &Request{Kind: Kind(random.IntN(4)), Data: make([]byte, []int{0, 8, 400, 70_000}[random.IntN(4)])}
		}
		usual, other := draw(), draw()
		for rank := range hosts {
			s.requests[rank] = []*Request{{Kind: usual.Kind, Data: slices.Clone(usual.Data)}}
		}
		s.requests[odd] = []*Request{other}
		absent := other.call() == usual.call()
		if absent {
			s.requests[odd] = nil
		}
		s.run()
		noticed := slices.ContainsFunc(s.exchanges, func(x *exchange) bool { return x.odd != nil })
		if early := slices.IndexFunc(s.exchanges, func(x *exchange) bool { return x.retired > 0 }); early >= 0 || noticed == absent {
			t.Fatalf("seed %d, hosts %v: rank %d calls %+v and the rest %+v; rank %d finished, and noticed is %v",
				seed, hosts, odd, other.call(), usual.call(), early, noticed)
		}
	}
}

// The table for flat groups in docs/collectives.md.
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
		s := simulate(route.Hosts(world), 3000, rand.New(rand.NewPCG(1, 0)))
		for rank := range world {
			s.requests[rank] = []*Request{{Kind: c.kind, Data: make([]byte, c.size)}}
			s.sent[rank] = -(world - 1) * headerSize
		}
		s.runAndCheck(t, c.kind.String(), nil)
		if !slices.Equal(s.sent, c.byRank) {
			t.Errorf("%v of %d bytes sent %v besides headers, want %v", c.kind, c.size, s.sent, c.byRank)
		}
	}
}

// FuzzHeader gives a rank arbitrary bytes in place of its peer's header.
func FuzzHeader(f *testing.F) {
	const size = 128 << 10
	request := func() *Request { return &Request{Kind: AllReduce, Data: make([]byte, size)} }
	valid := header{signature: signatureOf(request(), 0)}
	for _, h := range []header{valid, {signature: valid.signature, share: 1, offset: 1 << 63}, {signature: signature{kind: 200, elem: 200}}} {
		var encoded [headerSize]byte
		h.encode(&encoded)
		f.Add(encoded[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		x := simulate(route.Hosts(2), 3000, rand.New(rand.NewPCG(1, 0))).exchanges[0]
		p := x.peers[0]
		x.admit(request())
		p.mapsMemory, x.shares = true, shareTable{{id: 1, views: [][]byte{make([]byte, 2*size)}}}
		*p.scatter.(*trickle).in = data
		x.step()
		switch {
		case x.odd != nil:
			if failure := mismatch(0, 0, &valid, p, nil); failure.Rank != 1 {
				t.Fatalf("blamed rank %d: %v", failure.Rank, failure)
			}
		case p.heard && p.header.signature != valid.signature:
			t.Fatalf("accepted %v", &p.header)
		}
	})
}
