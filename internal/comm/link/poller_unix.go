//go:build linux || darwin

package link

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Poller puts a thread to sleep until a link can move. It calls poll(2)
// itself: the Go runtime's poller would wake a thread for every packet, and
// that thread would share a core with the caller's kernels.
type Poller struct {
	fds     []unix.PollFd // the first is the reading end of the wake-up pipe
	timeout time.Duration
	drained [64]byte

	mu     sync.Mutex
	wakeFD int // -1 once closed
	wakeUp [1]byte
}

const forever = time.Hour

// NewPoller returns a poller that watches nothing.
func NewPoller() (*Poller, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var pipe [2]int
	if err := unix.Pipe(pipe[:]); err != nil {
		return nil, fmt.Errorf("make a pipe: %w", err)
	}
	p := &Poller{fds: []unix.PollFd{{Fd: int32(pipe[0]), Events: unix.POLLIN}}, wakeFD: pipe[1], timeout: forever}
	for _, fd := range pipe {
		unix.CloseOnExec(fd)
		if err := unix.SetNonblock(fd, true); err != nil {
			p.Close()
			return nil, err
		}
	}
	return p, nil
}

// Add makes the next Wait end when fd has one of the events.
func (p *Poller) Add(fd int, events int16) {
	p.fds = append(p.fds, unix.PollFd{Fd: int32(fd), Events: events})
}

// Within makes the next Wait end after d at the latest.
func (p *Poller) Within(d time.Duration) { p.timeout = min(p.timeout, d) }

// Wait sleeps, and then forgets what it was asked to watch. It may end early.
func (p *Poller) Wait() {
	if p.timeout > 0 {
		if n, _ := unix.Poll(p.fds, int(p.timeout.Milliseconds())); n > 0 && p.fds[0].Revents != 0 {
			_, _ = unix.Read(int(p.fds[0].Fd), p.drained[:])
		}
	}
	p.fds, p.timeout = p.fds[:1], forever
}

// Wake ends the current or the next Wait. Any goroutine may call it, even after Close.
func (p *Poller) Wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.wakeFD >= 0 {
		_, _ = unix.Write(p.wakeFD, p.wakeUp[:]) // a full pipe wakes as well
	}
}

// Close frees the poller.
func (p *Poller) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = unix.Close(int(p.fds[0].Fd))
	_ = unix.Close(p.wakeFD)
	p.wakeFD = -1
}

// Detach returns a non-blocking descriptor of conn's socket that the runtime
// does not watch once the caller has closed conn.
func Detach(conn syscall.Conn) (int, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	fd := -1
	var dupErr error
	err = raw.Control(func(original uintptr) { fd, dupErr = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(err, dupErr)
}

// WouldBlock reports whether a system call only asks to be tried again.
func WouldBlock(err error) bool {
	return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)
}
