package cuda

import (
	"errors"

	"github.com/lockstep/lockstep/internal/device"
)

var errNotBuilt = errors.New("this program was built without CUDA support: on Linux, with a C compiler and CUDA's headers, build it with `go build -tags gpu` (see docs/gpu.md)")

// Open returns the GPU of the rank that is number localRank among the
// localWorldSize on this host.
func Open(localRank, localWorldSize int) (device.Device, error) { return nil, errNotBuilt }

// Probe describes the driver, the GPUs and the libraries, one to a line.
func Probe() []string { return []string{"CUDA: " + errNotBuilt.Error()} }
