// Package handle gives this module's packages what an allreduce.Group hides from users.
package handle

import (
	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
)

// Of returns the Comm behind group.
func Of(group *allreduce.Group) *comm.Comm { return (*comm.Handle)(group).Comm() }
