package engine

import (
	"cmp"
	"runtime"

	"github.com/lockstep/lockstep/internal/run/device"
)

// lease frees a machine's resources once nothing refers to it, since programs
// written for the tape seldom call Close.
type lease struct{ cleanup runtime.Cleanup }

func newLease(held resources) *lease {
	l := &lease{}
	// Freeing may wait for a collective, which a cleanup must not, and nobody is left to hear of a failure.
	l.cleanup = runtime.AddCleanup(l, func(held resources) { go func() { _ = held.free() }() }, held)
	return l
}

// resources is what the collector cannot free: threads, device memory and groups.
type resources struct {
	device device.Device
	ranks  *ranks
}

func (m *Machine) resources() resources {
	held := resources{ranks: m.ranks}
	if m.executor != nil {
		held.device = m.executor.Device
	}
	return held
}

func (r resources) free() (err error) {
	if r.device != nil {
		err = r.device.Close()
	}
	if r.ranks != nil {
		err = cmp.Or(err, r.ranks.close())
	}
	return err
}
