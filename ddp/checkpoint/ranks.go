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

// ranks keeps all ranks on one path through a save or load. The methods that
// return an error are collective. With no group, this process is alone.
type ranks struct{ group *comm.Comm }

func (r ranks) size() int {
	if r.group == nil {
		return 1
	}
	return r.group.WorldSize()
}

func (r ranks) isRoot() bool { return r.group == nil || r.group.Rank() == root }

// broadcast fills data with one rank's.
func (r ranks) broadcast(data []byte, from int) error {
	if r.size() == 1 {
		return nil
	}
	return r.group.Do(context.Background(), &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Root: from, Data: data, Label: label})
}

// share returns the root's data, whose length the others do not know.
func (r ranks) share(data []byte) ([]byte, error) {
	if r.size() == 1 {
		return data, nil
	}
	return agree.Broadcast(r.group, label, data, root)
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
	if r.size() == 1 {
		return own
	}
	failure, err := agree.FirstFailure(r.group, label, own)
	if failure == nil {
		return err
	}
	return fmt.Errorf("rank %d: %w", failure.Rank, failure.Err)
}

// compare fails, with the advice, unless all ranks have the same facts.
func (r ranks) compare(facts []string, advice string) error {
	if r.size() == 1 {
		return nil
	}
	difference, err := agree.Compare(r.group, label, facts, nil)
	if difference != nil {
		return fmt.Errorf("%v; %s", difference, advice)
	}
	return err
}

// agreeOn fails unless all ranks are about to move the same tensors.
func (r ranks) agreeOn(tensors []state.Tensor) error {
	facts := make([]string, len(tensors))
	for i, t := range tensors {
		facts[i] = fmt.Sprintf("the tensor %q, %v%v", t.Name, t.DType, t.Shape)
	}
	return r.compare(facts, "all ranks must pass the same parts and options")
}

// ofEachRank turns a tensor that each rank has its own value of into one for each rank.
func (r ranks) ofEachRank(t state.Tensor) []state.Tensor {
	if !t.PerRank || r.size() == 1 {
		return []state.Tensor{t}
	}
	each := make([]state.Tensor, r.size())
	for rank := range each {
		isOwn := rank == r.group.Rank()
		each[rank] = t
		each[rank].Name = ofRank(rank, t.Name)
		each[rank].Read = func(offset int, dst []byte) error {
			if err := r.agree(t.Read(offset, dst)); err != nil {
				return err
			}
			return r.broadcast(dst, rank)
		}
		each[rank].Write = func(offset int, src []byte) error {
			if !isOwn {
				return nil
			}
			return t.Write(offset, src)
		}
	}
	return each
}

// asInFile is ofEachRank if the file has a value for each of these ranks, under
// the prefix. Otherwise all take the one value, or rank 0's.
func (r ranks) asInFile(h *header, prefix string, t state.Tensor) []state.Tensor {
	if h.tensors[prefix+ofRank(r.size()-1, t.Name)] == nil || h.tensors[prefix+ofRank(r.size(), t.Name)] != nil {
		return []state.Tensor{t}
	}
	return r.ofEachRank(t)
}
