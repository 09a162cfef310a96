package tcp

import (
	"net"
	"sync"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// NewPumpedLink is NewLink for any system: goroutines make the blocking calls, at the price of a copy.
func NewPumpedLink(scatter, gather net.Conn, size int, wake func()) link.Link {
	return &pair{newPump(scatter, size, wake), newPump(gather, size, wake)}
}

type pump struct {
	conn    net.Conn
	inbox   link.Inbox
	out, in transfer
	running sync.WaitGroup
}

// transfer is a buffer that goes to a goroutine for one read or write, and comes back.
type transfer struct {
	buf   []byte
	away  bool
	tasks chan []byte
	done  chan outcome
}

type outcome struct {
	n   int
	err error
}

func newPump(conn net.Conn, size int, wake func()) *pump {
	p := &pump{conn: conn, inbox: link.NewInbox(size + link.Align)}
	for e, move := range map[*transfer]func([]byte) (int, error){&p.out: conn.Write, &p.in: conn.Read} {
		*e = transfer{buf: make([]byte, size), tasks: make(chan []byte, 1), done: make(chan outcome, 1)}
		p.running.Go(func() {
			for buf := range e.tasks {
				n, err := move(buf)
				e.done <- outcome{n, err}
				wake()
			}
		})
	}
	return p
}

func (e *transfer) send(n int) {
	e.away = true
	e.tasks <- e.buf[:n]
}

func (e *transfer) poll() (int, error) {
	select {
	case result := <-e.done:
		e.away = false
		return result.n, result.err
	default:
		return 0, nil
	}
}

func (p *pump) Send(head, body []byte) (int, error) {
	if !p.out.away {
		p.out.send(link.Gather(p.out.buf, head, body, 0))
	}
	return p.out.poll()
}

func (p *pump) Peek(want int) ([]byte, error) {
	for p.inbox.Len() < min(want, link.Align) {
		if !p.in.away {
			p.in.send(len(p.in.buf))
		}
		n, err := p.in.poll()
		if n == 0 {
			return p.inbox.Peek(want), err
		}
		p.inbox.Grow(copy(p.inbox.Room(), p.in.buf[:n]))
	}
	return p.inbox.Peek(want), nil
}

func (p *pump) Discard(n int) { p.inbox.Discard(n) }

func (p *pump) Read(dst []byte) (int, error) { return link.ReadByPeek(p, dst) }

func (p *pump) watch(*link.Poller) {}

func (p *pump) close() error {
	err := p.conn.Close()
	close(p.out.tasks)
	close(p.in.tasks)
	p.running.Wait()
	return err
}
