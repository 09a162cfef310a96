//go:build !linux && !darwin

package tcp

import (
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// NewLink takes over both connections. It buffers up to size bytes from each,
// and calls wake whenever one of them can move.
func NewLink(scatter, gather *wire.Conn, size int, _ time.Duration, wake func()) (link.Link, error) {
	return NewPumpedLink(scatter, gather, size, wake), nil
}
