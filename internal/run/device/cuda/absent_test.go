//go:build !gpu

package cuda

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/run/device"
)

func TestABuildWithoutTheTagSaysHowToBuild(t *testing.T) {
	if _, err := Open(0, 1, device.FullPrecision); err == nil || !strings.Contains(err.Error(), "-tags gpu") {
		t.Error(err)
	}
	if _, err := allreduce.Join(t.Context(), allreduce.WithBackend(allreduce.NCCL)); err == nil || !strings.Contains(err.Error(), "-tags gpu") {
		t.Error(err)
	}
	if lines := Probe(); len(lines) != 1 || !strings.Contains(lines[0], "-tags gpu") {
		t.Error(lines)
	}
}
