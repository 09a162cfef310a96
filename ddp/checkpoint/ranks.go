package checkpoint

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// root is the rank that has the file system.
const root = 0

// label names the collectives of a save or load in errors.
const label = "a checkpoint"

// ranks keeps all ranks on one path through a save or load. Every method but
// isRoot is collective.
type ranks struct{ group *comm.Comm }

func (r ranks) isRoot() bool { return r.group.Rank() == root }

// broadcast fills data with the root's.
func (r ranks) broadcast(data []byte) error {
	return r.group.Do(context.Background(), &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Root: root, Data: data, Label: label})
}

// onRoot calls do on the root, and returns its error on all ranks.
func (r ranks) onRoot(do func() error) error {
	if r.isRoot() {
		return r.agree(do())
	}
	return r.agree(nil)
}

// agree returns, on all ranks, the error of the lowest rank that has one.
func (r ranks) agree(own error) error {
	failure, err := agree.FirstFailure(r.group, label, own)
	switch {
	case failure == nil:
		return err
	case r.group.WorldSize() == 1:
		return failure.Err
	}
	return fmt.Errorf("rank %d: %w", failure.Rank, failure.Err)
}

// agreeOn fails unless all ranks are about to move the same tensors.
func (r ranks) agreeOn(tensors []state.Tensor) error {
	facts := make([]string, len(tensors))
	for i, t := range tensors {
		facts[i] = fmt.Sprintf("the tensor %q, %v%v", t.Name, t.DType, t.Shape)
	}
	difference, err := agree.Compare(r.group, label, facts, nil)
	if difference != nil {
		return fmt.Errorf("%v; all ranks must pass the same parts and options", difference)
	}
	return err
}
