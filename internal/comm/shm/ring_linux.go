//go:build amd64 || arm64

package shm

import (
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/kernels/vec"
)

// The rings rely on no order of plain loads and stores, so they hold on Arm too.
// Bytes are written before the atomic store of a counter, and read after an atomic
// load that has seen it; the other counter hands the room back in the same way.
// Shared buffers change hands by a header or a receipt that passes through a ring.
// Go's atomics are sequentially consistent, which the doorbell needs besides.

// step bounds one copy into or out of a ring, so that the other side can begin on it.
const step = 32 << 10

// counter has a pair of cache lines to itself, since processors fetch lines in pairs.
type counter struct {
	atomic.Uint64
	_ [120]byte
}

// controlBlock opens the memory of a link, and is followed by its four rings.
// The first index is the side, the second the stream.
type controlBlock struct {
	written, consumed [2][2]counter // bytes so far
	asleep            [2]counter    // the events that the side wants to be woken for
}

// controlSize is half a page, since copies between equal places in two pages can be slow.
const controlSize = 2048

var _ [controlSize - unsafe.Sizeof(controlBlock{})]byte // it must fit

// rings is a link made of a ring for each stream and direction. A socket wakes
// a peer that sleeps, and tells when the peer has gone.
type rings struct {
	memory          []byte
	doorbell        int
	chimes          [64]byte // what passes through the doorbell; on the stack it would escape under -race
	asleep, theirs  *counter
	scatter, gather stream
	awaited         uint64 // events that calls have missed since the last Watch
	hungUp          bool
}

type stream struct {
	link       *rings
	out, in    ring
	data, room uint64 // its two events
}

// ring is one side's view. It reads the other side's counter only when the last value will not do.
type ring struct {
	buf         []byte
	mine, other *counter
	at, seen    uint64
}

// NewLink sets up a link with the process at the other end of conn, of which
// just one must lead. Each ring has size bytes, a power of two. The caller closes conn.
func NewLink(conn *net.UnixConn, leads bool, size int) (link.Link, error) {
	memory, err := agreeOnMemory(conn, leads, controlSize+4*size)
	if err != nil {
		return nil, err
	}
	doorbell, err := link.Detach(conn)
	if err != nil {
		Unmap(memory)
		return nil, err
	}
	me, them := 1, 0
	if leads {
		me, them = 0, 1
	}
	control := (*controlBlock)(unsafe.Pointer(&memory[0]))
	buf := func(side, stream int) []byte { return memory[controlSize+(2*side+stream)*size:][:size] }
	l := &rings{memory: memory, doorbell: doorbell, asleep: &control.asleep[me], theirs: &control.asleep[them]}
	for i, s := range []*stream{&l.scatter, &l.gather} {
		*s = stream{
			link: l, data: 1 << (2 * i), room: 2 << (2 * i),
			out: ring{buf: buf(me, i), mine: &control.written[me][i], other: &control.consumed[them][i]},
			in:  ring{buf: buf(them, i), mine: &control.consumed[me][i], other: &control.written[them][i]},
		}
	}
	return l, nil
}

func agreeOnMemory(conn *net.UnixConn, leads bool, size int) ([]byte, error) {
	if !leads {
		memory, err := receiveMemory(conn)
		if err == nil && len(memory) != size {
			Unmap(memory)
			return nil, fmt.Errorf("the peer's rings have %d bytes, not %d", len(memory), size)
		}
		return memory, err
	}
	file, err := create(size)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := sendFile(conn, file); err != nil {
		return nil, err
	}
	return mapFile(file)
}

func (l *rings) Streams() (scatter, gather link.Stream) { return &l.scatter, &l.gather }

func (l *rings) Close() error {
	Unmap(l.memory)
	return unix.Close(l.doorbell)
}

func (l *rings) Watch(poller *link.Poller) {
	awaited := l.awaited
	l.awaited = 0
	if awaited == 0 {
		return
	}
	if n, err := unix.Read(l.doorbell, l.chimes[:]); n <= 0 && !link.WouldBlock(err) {
		l.hungUp = true
	}
	// The peer moves a counter and then reads the flag, so one of the two sees the other.
	l.asleep.Store(awaited)
	if l.hungUp || awaited&(l.scatter.happened()|l.gather.happened()) != 0 {
		poller.Within(0)
	}
	poller.Add(l.doorbell, unix.POLLIN)
}

func (s *stream) happened() (events uint64) {
	if s.in.other.Load() != s.in.seen {
		events |= s.data
	}
	if s.out.other.Load() != s.out.seen {
		events |= s.room
	}
	return events
}

// miss records that a call could not move for want of event.
func (l *rings) miss(event uint64) error {
	if l.hungUp {
		return io.EOF
	}
	l.awaited |= event
	return nil
}

// advance publishes n more bytes, and wakes the peer if it sleeps for that.
func (l *rings) advance(r *ring, n int, event uint64) {
	r.at += uint64(n+link.Align-1) &^ (link.Align - 1)
	r.mine.Store(r.at)
	if l.theirs.Load()&event != 0 && l.theirs.Swap(0) != 0 {
		_, _ = unix.Write(l.doorbell, l.chimes[:1]) // Watch notices a peer that has gone
	}
}

// span returns up to want bytes from r's position to the other side's counter plus lead, as far as they are contiguous.
func (r *ring) span(want int, lead uint64) []byte {
	if r.seen+lead-r.at < uint64(want) {
		r.seen = r.other.Load()
	}
	rest := r.buf[r.at&uint64(len(r.buf)-1):]
	return rest[:min(uint64(want), r.seen+lead-r.at, uint64(len(rest)))]
}

func (s *stream) Send(head, body []byte) (int, error) {
	room := s.out.span(len(head)+min(len(body), step), uint64(len(s.out.buf)))
	if len(room) == 0 {
		return 0, s.link.miss(s.room)
	}
	n := copy(room, head)
	n += vec.Overwrite(room[n:], body)
	s.link.advance(&s.out, n, s.data)
	return n, nil
}

func (s *stream) Peek(want int) ([]byte, error) {
	arrived := s.in.span(min(want, step), 0)
	if len(arrived) == 0 {
		return nil, s.link.miss(s.data)
	}
	return arrived, nil
}

func (s *stream) Discard(n int) { s.link.advance(&s.in, n, s.room) }

func (s *stream) Read(p []byte) (int, error) { return link.ReadByPeek(s, p) }
