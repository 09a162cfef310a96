//go:build !linux && !darwin

package tcp

import (
	"net"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// NewLink takes over both connections. It buffers up to size bytes from each,
// and calls wake whenever one of them can move.
func NewLink(scatter, gather *net.TCPConn, size int, wake func()) (link.Link, error) {
	return NewPumpedLink(scatter, gather, size, wake), nil
}
