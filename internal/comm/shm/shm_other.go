//go:build !linux || !(amd64 || arm64)

package shm

import (
	"errors"
	"net"
	"os"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// Supported reports false: other systems use TCP.
func Supported() bool { return false }

// NewLink is not supported.
func NewLink(*net.UnixConn, bool, int) (link.Link, error) { return nil, errors.ErrUnsupported }

// NewBuffer is not supported.
func NewBuffer(int) (*Buffer, *os.File, error) { return nil, nil, errors.ErrUnsupported }

// SwapBuffers is not supported.
func SwapBuffers(*net.UnixConn, *os.File) ([]byte, error) { return nil, errors.ErrUnsupported }

// Release does nothing.
func (*Buffer) Release() {}

// Unmap does nothing.
func Unmap([]byte) {}

// SameUser reports false.
func SameUser(*net.UnixConn) bool { return false }
