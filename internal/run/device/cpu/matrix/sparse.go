package matrix

import (
	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/prim"
)

// sparseProduct takes the place of a dense product in the steps that find the
// left operand to be mostly zeros. A task is one panel of columns for one run of
// rows. Each worker lists the runs that it needs itself, which is quicker than
// waiting for the lists and reading them from another core's cache.
type sparseProduct struct {
	*matMul
	sparse *gemm.Sparse
}

// multiply returns how many of the first columns it has computed.
func (s *sparseProduct) multiply() int {
	// Memory is reserved in any case, lest a late step be the first to allocate it.
	s.pool.Reserve(s.sparse.ScratchBytes())
	if !s.sparse.Gains(s.a, s.m) {
		return 0
	}
	s.held.forget()
	s.pool.Run(prim.CeilDiv(s.m, s.sparse.Rows)*s.sparse.Panels, s)
	return s.sparse.Panels * s.sparse.Width
}

func (s *sparseProduct) Do(task, worker int) {
	scratch, row := s.pool.Scratch(worker, s.sparse.ScratchBytes()), task/s.sparse.Panels*s.sparse.Rows
	rows := min(s.sparse.Rows, s.m-row)
	if !s.held.repeats(worker, row) {
		s.sparse.List(s.a.From(row, 0), rows, scratch)
	}
	s.sparse.Multiply(s.engine.From(s.result, row, 0), s.b, task%s.sparse.Panels, rows, scratch)
}
