// Package tcp links two ranks by a pair of TCP connections.
package tcp

import (
	"errors"

	"github.com/lockstep/lockstep/internal/comm/link"
)

type stream interface {
	link.Stream
	watch(*link.Poller)
	close() error
}

type pair struct{ scatter, gather stream }

func (p *pair) Streams() (scatter, gather link.Stream) { return p.scatter, p.gather }

func (p *pair) Watch(poller *link.Poller) {
	p.scatter.watch(poller)
	p.gather.watch(poller)
}

func (p *pair) Close() error { return errors.Join(p.scatter.close(), p.gather.close()) }
