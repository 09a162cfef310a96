//go:build !mpi || !cgo

package mpi

import (
	"net"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// Built reports whether this build has MPI.
const Built = false

// World cannot be opened in this build.
type World struct{}

// Open returns ErrNotBuilt.
func Open(_, _ int) (*World, error) { return nil, ErrNotBuilt }

// Link returns ErrNotBuilt.
func (*World) Link(_ net.Conn, _, _ int) (link.Link, error) { return nil, ErrNotBuilt }

// Close does nothing.
func (*World) Close(bool) {}
