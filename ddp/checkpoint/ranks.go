package checkpoint

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/state"
)

// root is the rank that has the file system.
const root = 0

// ranks keeps all ranks on one path through a save or load. Every method but
// isRoot is collective.
type ranks struct{ group *allreduce.Group }

func (r ranks) isRoot() bool { return r.group.Rank() == root }

func (r ranks) broadcast(data []byte, from int) error {
	return allreduce.Broadcast(context.Background(), r.group, data, from)
}

// share returns one rank's data, whose length the others do not know.
func (r ranks) share(data []byte, from int) ([]byte, error) {
	length := []int{len(data)}
	if err := allreduce.Broadcast(context.Background(), r.group, length, from); err != nil {
		return nil, err
	}
	if r.group.Rank() != from {
		data = make([]byte, length[0])
	}
	return data, r.broadcast(data, from)
}

// onRoot calls do on the root, and returns its error on all ranks.
func (r ranks) onRoot(do func() error) error {
	if r.isRoot() {
		return r.agree(do())
	}
	return r.agree(nil)
}

// sharedKinds are the causes that errors.Is finds on every rank.
var sharedKinds = []error{fs.ErrNotExist, fs.ErrPermission}

// agree returns, on all ranks, the error of the lowest rank that has one.
func (r ranks) agree(own error) error {
	world := r.group.WorldSize()
	first := []int{world}
	if own != nil {
		first[0] = r.group.Rank()
	}
	if err := allreduce.AllReduce(context.Background(), r.group, first, allreduce.Min); err != nil || first[0] == world {
		return err
	}
	from := first[0]
	var report []byte // the kind, counted from 1, and then the text
	if r.group.Rank() == from {
		kind := slices.IndexFunc(sharedKinds, func(kind error) bool { return errors.Is(own, kind) })
		report = append([]byte{byte(kind + 1)}, own.Error()...)
	}
	report, err := r.share(report, from)
	switch {
	case err != nil:
		return err
	case r.group.Rank() == from:
		err = own
	case report[0] == 0:
		err = errors.New(string(report[1:]))
	default:
		err = relayedError{string(report[1:]), sharedKinds[report[0]-1]}
	}
	if world > 1 {
		err = fmt.Errorf("rank %d: %w", from, err)
	}
	return err
}

// relayedError is another rank's error.
type relayedError struct {
	text string
	kind error
}

func (e relayedError) Error() string { return e.text }
func (e relayedError) Unwrap() error { return e.kind }

// agreeOn fails unless all ranks are about to move the same tensors.
func (r ranks) agreeOn(tensors []state.Tensor) error {
	digest := sha256.New()
	for _, t := range tensors {
		fmt.Fprintf(digest, "%q%v%v", t.Name, t.DType, t.Shape)
	}
	roots := digest.Sum(nil)
	err := r.broadcast(roots, root)
	if err == nil && !bytes.Equal(roots, digest.Sum(nil)) {
		err = errors.New("its tensors are not those of rank 0; all ranks must pass the same parts and options")
	}
	return r.agree(err)
}
