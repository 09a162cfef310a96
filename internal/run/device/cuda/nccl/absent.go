//go:build !(gpu && linux && cgo)

package nccl

import (
	"context"

	"github.com/lockstep/lockstep/internal/comm"
)

// Built reports whether this program can use NCCL.
const Built = false

// NewCarrier says how to build a program that can.
func NewCarrier(context.Context, *comm.Comm) (comm.Carrier, error) { return nil, ErrNotBuilt }
