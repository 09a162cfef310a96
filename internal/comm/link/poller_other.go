//go:build !linux && !darwin

package link

import "time"

// Poller puts a goroutine to sleep until a link wakes it.
type Poller struct {
	wake    chan struct{}
	timer   *time.Timer
	timeout time.Duration
}

const forever = time.Hour

// NewPoller returns a poller.
func NewPoller() (*Poller, error) {
	return &Poller{wake: make(chan struct{}, 1), timer: time.NewTimer(forever), timeout: forever}, nil
}

// Within makes the next Wait end after d at the latest.
func (p *Poller) Within(d time.Duration) { p.timeout = min(p.timeout, d) }

// Wait sleeps. It may end early.
func (p *Poller) Wait() {
	p.timer.Reset(p.timeout)
	select {
	case <-p.wake:
	case <-p.timer.C:
	}
	p.timeout = forever
}

// Wake ends the current or the next Wait. Any goroutine may call it, even after Close.
func (p *Poller) Wake() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Close frees the poller.
func (p *Poller) Close() { p.timer.Stop() }
