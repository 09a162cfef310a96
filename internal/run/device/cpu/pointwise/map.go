package pointwise

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/program"
)

// tilesPerBlock bounds how many tiles are summed one after another. A longer
// cell is cut into blocks, whose totals are then summed pairwise.
const tilesPerBlock = 32

// mapKernel runs a Map as a list of vector steps on one cache-sized tile after
// another. Its items are the blocks of all cells.
type mapKernel struct {
	site
	grid
	set          *vec.Set
	steps        []step
	innerSteps   []step // those that every tile runs
	moving       []mover
	reductions   []reduction
	constants    []float64 // each slot starts with a constant of the Map's type
	prefetched   []uint8   // operands
	scratchBytes int
	blocks       int // in each cell

	accumulate bool           // of this launch
	partials   unsafe.Pointer // of this launch
}

// mover is a base that the innermost loop moves.
type mover struct{ base, stride int }

// step is one call of a vector kernel or, with no kernel, a move.
type step struct {
	kernel   vec.Kernel
	places   [4]place // the destination first
	colSteps [2]int   // of a move
	fetches  []uint8  // operands whose later tiles are prefetched first
	mode     program.Mode
	shape    variation
	depth    int8 // the step is repeated when this loop, or one outside it, moves
}

// asOneRow is the shape of a step whose operands have no gaps between rows.
const asOneRow = byBoth + 1

// frame is a task's position and the addresses that follow from it.
type frame struct {
	cursor
	bases [baseCount]unsafe.Pointer
}

func (f *frame) tile(p *place) vec.Tile {
	return vec.Tile{At: unsafe.Add(f.bases[p.base], p.offset), Step: p.rowStep}
}

func (f *frame) view(p *place, colStep int) vec.View {
	return vec.View{At: unsafe.Add(f.bases[p.base], p.offset), RowStep: p.rowStep, ColStep: colStep}
}

func (k *mapKernel) Launch(step *program.Step) {
	k.accumulate = step.Accumulate
	if k.blocks == 1 {
		k.pool.Run(k.tasks, k)
		return
	}
	k.partials = unsafe.Pointer(unsafe.SliceData(k.pool.Shared(k.partialBytes())))
	k.pool.Run(k.tasks, k)
	k.pool.Run(min(k.tasks, k.cells), (*blockCombiner)(k))
	k.partials = nil
}

func (k *mapKernel) Do(task, worker int) {
	var f frame
	f.bases[scratchBase] = unsafe.Pointer(unsafe.SliceData(k.pool.Scratch(worker, k.scratchBytes)))
	f.bases[constantBase] = unsafe.Pointer(unsafe.SliceData(k.constants))
	from, to := k.share(task)
	cell, block := from/k.blocks, from%k.blocks
	k.seek(&f.cursor, cell*k.tilesPerCell+block*tilesPerBlock)
	if k.tilesPerCell == 1 && len(k.reductions) == 0 {
		k.runTiles(&f, -1, to-from)
		return
	}
	moved := -1
	for item := from; item < to; item++ {
		k.clearTotals(&f)
		k.runTiles(&f, moved, min(tilesPerBlock, k.tilesPerCell-block*tilesPerBlock))
		k.finishBlock(&f, item)
		moved, block = k.advance(&f.cursor), (block+1)%k.blocks
	}
}

// runTiles stops on the last of its tiles. moved is the outermost loop that moved to reach the first.
func (k *mapKernel) runTiles(f *frame, moved, tiles int) {
	for {
		k.locate(f)
		k.runSteps(f, k.steps, int8(moved))
		alike := min(tiles-1, k.alikeAhead(&f.cursor))
		if alike > 0 {
			k.runAlike(f, alike)
		}
		tiles -= 1 + alike
		if tiles == 0 {
			return
		}
		moved = k.advance(&f.cursor)
	}
}

// runAlike goes on along the innermost loop, where only a few addresses change.
func (k *mapKernel) runAlike(f *frame, tiles int) {
	for range tiles {
		for _, m := range k.moving {
			f.bases[m.base] = unsafe.Add(f.bases[m.base], m.stride)
		}
		k.runSteps(f, k.innerSteps, 0)
	}
	k.shift(&f.cursor, len(k.loops)-1, tiles)
}

func (k *mapKernel) locate(f *frame) {
	for i, arg := range k.args {
		f.bases[i] = unsafe.Pointer(&arg.Block.Host[arg.Offset+f.offsets[i]])
	}
	for i, operand := range k.prefetched {
		f.bases[aheadBase+i] = unsafe.Add(f.bases[operand], k.nextOffset(&f.cursor, int(operand)))
	}
}

// runSteps runs those steps whose operands have changed since the last tile.
func (k *mapKernel) runSteps(f *frame, steps []step, moved int8) {
	widths := [...]int{uniform: 1, byRow: f.rows, byCol: f.cols, byBoth: f.cols, asOneRow: f.rows * f.cols}
	for i := range steps {
		s := &steps[i]
		if s.depth < moved {
			continue
		}
		for _, operand := range s.fetches {
			k.set.Prefetch(f.bases[operand], fetchDistance, k.tileBytes())
		}
		rows, cols := 1, widths[s.shape]
		if s.shape == byBoth {
			rows = f.rows
		}
		p := &s.places
		if s.kernel != nil {
			s.kernel(f.tile(&p[0]), f.tile(&p[1]), f.tile(&p[2]), f.tile(&p[3]), rows, cols)
		} else {
			k.set.Move(f.view(&p[0], s.colSteps[0]), f.view(&p[1], s.colSteps[1]), rows, cols, k.adds(s.mode))
		}
	}
}

func (k *mapKernel) adds(mode program.Mode) bool {
	return (&program.Step{Accumulate: k.accumulate}).Adds(mode)
}
