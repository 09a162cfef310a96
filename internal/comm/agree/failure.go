package agree

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
)

// Failure is the error of the lowest rank that has one. On other ranks Err has
// its text, and errors.Is finds fs.ErrNotExist and fs.ErrPermission in it.
type Failure struct {
	Rank int
	Err  error
}

var sharedKinds = []error{fs.ErrNotExist, fs.ErrPermission}

// FirstFailure returns nil if no rank passes an error. Its own error is the group's.
func FirstFailure(group *comm.Comm, label string, own error) (*Failure, error) {
	first := []int64{int64(group.WorldSize())}
	if own != nil {
		first[0] = int64(group.Rank())
	}
	err := reduce(group, label, comm.Min, comm.Int64, prim.Bytes(first))
	failure := &Failure{int(first[0]), own}
	if err != nil || failure.Rank == group.WorldSize() {
		return nil, err
	}
	var report []byte // the kind, counted from 1, and then the text
	if own != nil {
		kind := slices.IndexFunc(sharedKinds, func(kind error) bool { return errors.Is(own, kind) })
		report = append([]byte{byte(kind + 1)}, own.Error()...)
	}
	if report, err = Broadcast(group, label, report, failure.Rank); err != nil {
		return nil, err
	}
	if group.Rank() != failure.Rank {
		failure.Err = relayedError{string(report[1:]), int(report[0]) - 1}
	}
	return failure, nil
}

type relayedError struct {
	text string
	kind int // in sharedKinds, or -1
}

func (e relayedError) Error() string { return e.text }

func (e relayedError) Is(target error) bool { return e.kind >= 0 && target == sharedKinds[e.kind] }
