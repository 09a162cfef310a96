package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// ranks is a machine's view of the job: the world, and its group in each scope.
type ranks struct {
	world  *comm.Comm
	groups exec.Groups
}

// split forms the groups of the scopes that a plan uses.
func (r *ranks) split(c *PlanConfig) error {
	r.groups[program.World], r.groups[program.Replicas] = r.world, r.world
	divided, hybrid := c.Partners > 1, len(c.Plan.HostSizes) > 1
	for scope, used := range [program.ScopeCount]bool{
		program.Replicas: divided, program.Partners: divided, program.LocalRanks: hybrid, program.LocalReplicas: hybrid && divided,
	} {
		if !used {
			continue
		}
		group, err := r.world.Split(context.Background(), groupOf(program.Scope(scope), r.world.Rank(), r.world.Hosts(), c.Partners))
		if err != nil {
			return err
		}
		r.groups[scope] = group
	}
	return nil
}

// close leaves the groups that split made.
func (r *ranks) close() (err error) {
	for _, group := range r.groups {
		if group != nil && group != r.world {
			err = cmp.Or(err, group.Close())
		}
	}
	return err
}

// compare fails on all ranks if one has failed, or if their facts differ.
func (r *ranks) compare(what string, facts func() []string, failure error) error {
	if r.world.WorldSize() == 1 || r.abortOn(failure) {
		return failure
	}
	var own []string
	if failure == nil {
		own = facts()
	}
	difference, err := agree.Compare(r.world, "the comparison of "+what, own, failure)
	if difference != nil {
		return fmt.Errorf("the ranks' %s differ: %v; every rank must build the same graph and give the same options", what, difference)
	}
	return err
}

// midstreamError is a failure after which other ranks may be waiting for
// collectives that this one will never start.
type midstreamError struct{ error }

func (e midstreamError) Unwrap() error { return e.error }

// midstream marks an error, if there is one, as the end of a job of several ranks.
func midstream(err error) error {
	if err == nil {
		return nil
	}
	return midstreamError{err}
}

// abortOn fails the world if err is marked by midstream, and reports whether it did.
func (r *ranks) abortOn(err error) bool {
	if err == nil || r.world.WorldSize() == 1 {
		return false
	}
	marked, found := errors.AsType[midstreamError](err)
	if found {
		r.world.Abort(marked.error)
	}
	return found
}
