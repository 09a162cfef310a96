// Package state describes training state, for checkpoints to move it in and out
// of machines and optimizers.
package state

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/prim"
)

// Role says what a tensor is for.
type Role uint8

const (
	// Weight is a parameter or a frozen weight, named as its node is.
	Weight Role = iota
	// Statistic is a BatchNorm running mean or variance.
	Statistic
	// Input is a leaf that is not known to be data. It is never saved, but takes
	// a file's tensor of its name, which shows that it is a weight.
	Input
	// Moment is optimizer state, described by Tensor.Moment.
	Moment
	// Scratch helps a run to resume bit for bit, but its shape may depend on
	// the ranks or the options. It starts afresh when the saved one does not fit.
	Scratch
)

// Tensor is one named array of training state, in its whole, unsharded shape.
// Offsets count elements in row-major order, so that it can be moved in pieces
// and no rank need hold all of it.
type Tensor struct {
	Name  string
	Role  Role
	DType prim.DType
	Shape []int
	// Node is that of a Weight or an Input, and Of names a Moment's weight.
	Node *gorgonia.Node
	Of   string
	// Trained marks a parameter. PerRank state differs from rank to rank, and
	// each reads and writes its own.
	Trained, PerRank bool
	// Unlisted marks a Weight that no option names. It was taken for one because
	// it stays fixed, so it may as well be a mask that has the batch's shape.
	Unlisted bool
	// Read fills dst on every rank. All ranks call it together, with the same range.
	Read func(offset int, dst []byte) error
	// Write is given the same bytes on every rank; each keeps what it holds.
	Write func(offset int, src []byte) error
}

// PieceBytes bounds the memory that moving a tensor takes.
const PieceBytes = 1 << 20

// InPieces calls move for successive ranges of the elements, with a part of
// buffer that is the size of the range.
func (t Tensor) InPieces(buffer []byte, move func(offset int, piece []byte) error) error {
	size, count := t.DType.Size(), prim.Count(t.Shape)
	for offset := 0; offset < count; offset += len(buffer) / size {
		if err := move(offset, buffer[:min(len(buffer), (count-offset)*size)]); err != nil {
			return err
		}
	}
	return nil
}

// Moment describes one of a weight's moments, with no way to read or write it yet.
func (t Tensor) Moment(name string) Tensor {
	return Tensor{Name: t.Name + "/" + name, Role: Moment, DType: t.DType, Shape: t.Shape, Of: t.Name, PerRank: t.PerRank}
}

// Source fills weights and statistics through their Write, with no other rank.
type Source func(into []Tensor) error

// Position is where a machine stands in its run.
type Position struct {
	Seed  uint64 // of its random generator, before the rank is mixed in
	Draws uint64 // training runs so far, each of which redraws random nodes
	Steps int64  // synchronised steps so far
	// Generation orders checkpoints before their steps do. It rises where the
	// count of steps starts again, as in a fine-tune.
	Generation int64
	// LatestIn is a directory in which no checkpoint is ahead of this position.
	LatestIn string
}

// Progress is an optimizer's state apart from its moments.
type Progress struct {
	Steps int64
	// Rate is the latest learning rate that the program set by hand, if any.
	Rate *float64
	// Order names the parameters of a solver that knows them only by their places.
	Order []string
}
