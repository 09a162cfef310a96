package engine

import (
	"cmp"

	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// threadCount returns the threads to compute on. Without a group, no other rank shares the cores.
func (c *Config) threadCount() int {
	var sharers cores.Sharers
	if c.Group != nil {
		sharers = handle.Of(c.Group).Sharers()
	}
	return cmp.Or(c.Threads, cores.Threads(sharers))
}
