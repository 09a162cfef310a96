package matrix

import "github.com/lockstep/lockstep/internal/kernels/gemm"

// sparseProduct takes the place of a dense product in the steps that find the
// left operand to be mostly zeros. For each run of rows, the tasks first list
// the entries of each block of depth, and then multiply each panel of columns.
type sparseProduct struct {
	*matMul
	sparse    *gemm.Sparse
	lists     []byte
	row, rows int
	listing   bool
}

// multiply returns how many of the first columns it has computed.
func (s *sparseProduct) multiply() int {
	s.a.At, s.b.At, s.result.At = s.in[0].at, s.in[1].at, s.out[0].at
	// Memory is reserved in any case, lest a late step be the first to allocate it.
	s.lists = s.pool.Shared(s.sparse.ListBytes())
	for worker := range s.pool.Threads() {
		s.pool.Scratch(worker, s.sparse.ScratchBytes())
	}
	if !s.sparse.Gains(s.a, s.m) {
		return 0
	}
	for s.row = 0; s.row < s.m; s.row += s.sparse.Rows {
		s.rows, s.listing = min(s.sparse.Rows, s.m-s.row), true
		s.run(s.sparse.Blocks, s.sparse.ScratchBytes(), s)
		s.listing = false
		s.run(s.sparse.Panels, s.sparse.ScratchBytes(), s)
	}
	return s.sparse.Panels * s.sparse.Width
}

func (s *sparseProduct) Do(task, worker int) {
	scratch := s.pool.Scratch(worker, s.sparse.ScratchBytes())
	if s.listing {
		s.sparse.List(s.lists, task, s.a.From(s.row, 0), s.rows, scratch)
		return
	}
	s.sparse.Multiply(s.engine.From(s.result, s.row, 0), s.lists, s.b, task, s.rows, scratch)
}
