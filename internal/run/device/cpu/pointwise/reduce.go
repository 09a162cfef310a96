package pointwise

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/program"
)

// reduction is a reduced output that steps do not write themselves. They add to
// its total, which has a row for each row of a tile.
type reduction struct {
	combine         vec.Kernel
	total, identity place
	output          value
	mode            program.Mode
}

// kept returns how many of n rows or columns are left after reducing.
func (e *extent) kept(n int) int {
	if e.reduced {
		return 1
	}
	return n
}

// totalWidth returns the elements in a row of a total.
func (k *mapKernel) totalWidth() int { return k.cols.kept(k.cols.tile) }

// cellSize returns the elements in one block's share of one output.
func (k *mapKernel) cellSize() int { return k.rows.kept(k.rows.tile) * k.totalWidth() }

// partialBytes returns the room for the totals of all blocks.
func (k *mapKernel) partialBytes() int {
	if k.blocks == 1 {
		return 0
	}
	return len(k.reductions) * k.items * k.cellSize() * k.elementBytes
}

func (k *mapKernel) partial(reduction, item int) unsafe.Pointer {
	return unsafe.Add(k.partials, (reduction*k.items+item)*k.cellSize()*k.elementBytes)
}

func (k *mapKernel) clearTotals(f *frame) {
	for i := range k.reductions {
		r := &k.reductions[i]
		k.set.Kernel(vec.Copy, vec.ScalarA)(f.tile(&r.total), f.tile(&r.identity), vec.Tile{}, vec.Tile{}, 1, k.rows.tile*k.totalWidth())
	}
}

// finishBlock hands each total on: to its output, if the cell has one block.
func (k *mapKernel) finishBlock(f *frame, item int) {
	for i := range k.reductions {
		r := &k.reductions[i]
		total := f.tile(&r.total)
		if k.rows.reduced {
			k.fold(r, total.At, k.rows.tile, k.totalWidth())
		}
		if k.blocks == 1 {
			k.writeCell(f, r, total.At)
		} else {
			k.set.Kernel(vec.Copy, 0)(vec.Tile{At: k.partial(i, item)}, total, vec.Tile{}, vec.Tile{}, 1, k.cellSize())
		}
	}
}

// fold combines adjacent rows pairwise into the first.
func (k *mapKernel) fold(r *reduction, first unsafe.Pointer, rows, width int) {
	for rows > 1 {
		half := rows / 2
		rows -= half
		front, back := vec.Tile{At: first}, vec.Tile{At: unsafe.Add(first, rows*width*k.elementBytes)}
		r.combine(front, front, back, vec.Tile{}, 1, half*width)
	}
}

func (k *mapKernel) writeCell(f *frame, r *reduction, total unsafe.Pointer) {
	source := vec.View{At: total, RowStep: r.total.rowStep, ColStep: k.elementBytes}
	k.set.Move(f.view(&r.output.place, r.output.colStep), source, k.rows.kept(f.rows), k.cols.kept(f.cols), k.adds(r.mode))
}

// blockCombiner is the job that follows when cells have several blocks.
type blockCombiner mapKernel

func (b *blockCombiner) Do(task, _ int) {
	k := (*mapKernel)(b)
	tasks := min(k.tasks, k.cells)
	for cell := k.cells * task / tasks; cell < k.cells*(task+1)/tasks; cell++ {
		var f frame
		k.seek(&f.cursor, cell*k.tilesPerCell)
		k.locate(&f)
		for i := range k.reductions {
			first := k.partial(i, cell*k.blocks)
			k.fold(&k.reductions[i], first, k.blocks, k.cellSize())
			k.writeCell(&f, &k.reductions[i], first)
		}
	}
}
