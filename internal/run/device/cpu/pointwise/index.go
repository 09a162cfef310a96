package pointwise

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// rowCost is the work of finding one row, apart from moving its elements.
const rowCost = 32

// gather's items are the rows of its result.
type gather struct {
	site
	tableRows, picks, rowBytes int
}

func newGather(instr *program.Instr, at site) *gather {
	out := instr.Out[0]
	k := &gather{site: at, tableRows: instr.In[0].Shape[1], picks: out.Shape[1], rowBytes: out.Shape[2] * out.DType().Size()}
	rows := out.Shape[0] * k.picks
	k.divide(rows, rows*(out.Shape[2]+rowCost))
	return k
}

func (k *gather) Launch(*program.Step) { k.pool.Run(k.tasks, k) }

func (k *gather) Do(task, _ int) {
	table, indices, out := k.memory(0), prim.As[int64](k.memory(1)), k.memory(2)
	from, to := k.share(task)
	batch, pick := from/k.picks, from%k.picks
	for row := from; row < to; row++ {
		source := batch*k.tableRows + int(indices[pick])
		copy(out[row*k.rowBytes:][:k.rowBytes], table[source*k.rowBytes:])
		pick++
		if pick == k.picks {
			batch, pick = batch+1, 0
		}
	}
}

// scatter's items are the rows of its result, so that no two tasks add to one.
type scatter struct {
	site
	add                               vec.Kernel
	tableRows, picks, width, rowBytes int
	mode                              program.Mode
	adding                            bool
}

func newScatter(instr *program.Instr, at site, level isa.Level) *scatter {
	in, out := instr.In[0], instr.Out[0]
	k := &scatter{
		site: at, add: vec.SetFor(out.DType(), level).Kernel(vec.Op(prim.Add), 0), mode: out.Mode,
		tableRows: out.Shape[1], picks: in.Shape[1], width: out.Shape[2], rowBytes: out.Shape[2] * out.DType().Size(),
	}
	// Every task reads all the indices, so there is one for each thread at most.
	k.divide(out.Shape[0]*k.tableRows, min(out.Count()+in.Count(), at.pool.Threads()*workPerTask))
	return k
}

func (k *scatter) Launch(step *program.Step) {
	k.adding = step.Adds(k.mode)
	k.pool.Run(k.tasks, k)
}

func (k *scatter) Do(task, _ int) {
	in, indices, table := k.memory(0), prim.As[int64](k.memory(1))[:k.picks], k.memory(2)
	from, to := k.share(task)
	if !k.adding {
		clear(table[from*k.rowBytes : to*k.rowBytes])
	}
	for batch := from / k.tableRows; batch*k.tableRows < to; batch++ {
		for pick, index := range indices {
			if row := batch*k.tableRows + int(index); from <= row && row < to {
				sum := vec.Tile{At: unsafe.Pointer(&table[row*k.rowBytes])}
				term := vec.Tile{At: unsafe.Pointer(&in[(batch*k.picks+pick)*k.rowBytes])}
				k.add(sum, sum, term, vec.Tile{}, 1, k.width)
			}
		}
	}
}
