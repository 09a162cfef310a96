// Package state lets checkpoints reach into machines and optimizers without
// either exporting its insides.
package state

import "github.com/lockstep/lockstep/internal/prim"

// Role says what a tensor is for.
type Role uint8

const (
	// Weight is a parameter or a frozen weight, named as its node is.
	Weight Role = iota
	// Statistic is a BatchNorm running mean or variance.
	Statistic
	// Moment is optimizer state, named by MomentName.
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

// MomentName names moment i of a parameter, with PyTorch's words for them.
func MomentName(param string, method prim.Method, i int) string {
	if method == prim.SGD {
		return "optimizer/" + param + "/momentum_buffer"
	}
	return "optimizer/" + param + "/" + [...]string{"exp_avg", "exp_avg_sq"}[i]
}

// Position is where a machine stands in its run.
type Position struct {
	Seed  uint64 // of its random generator, before the rank is mixed in
	Draws uint64 // training runs so far, each of which redraws random nodes
	Steps int64  // synchronised steps so far
}

// Machine is the inside of a ddp.Machine.
type Machine interface {
	// Tensors finishes work in flight, then lists the state in an order that
	// all ranks share. It includes moments only if the update is in the plan.
	// It fails in the middle of an accumulation. All ranks call it together.
	Tensors() ([]Tensor, error)
	Position() Position
	// Resume sets the position, and tells the machine that tensors were written.
	Resume(Position) error
}

// Optimizer is the inside of an optim.Optimizer.
type Optimizer interface {
	// Rule returns the settings of the next step, its schedule applied.
	Rule() prim.Rule
	// Advance counts a step that a machine has made with that rule.
	Advance()
	// Attach hands the update and the moments to a machine, after which the
	// optimizer's own Step does nothing. It fails if the optimizer is in use.
	Attach() error
}
