//go:build !linux

package matrix

import (
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
)

func fenced(_ testing.TB, size int) []byte { return prim.Bytes(make([]float64, size/8+1))[:size] }
