package engine

import (
	"context"
	"sort"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// store reads and writes parameters' weights or moments as if they were whole,
// however they are spread over the ranks.
type store struct {
	executor *exec.Executor
	buffer   *program.Buffer
	// runs holds, by parameter and in order, the elements that this rank has.
	// among is the ranks that together have each element once, or nil if this one has all.
	runs  [][]distribute.Run
	among []*comm.Comm
}

func newStore(executor *exec.Executor, r *ranks, p *Planning, buffer *program.Buffer) *store {
	s := &store{executor, buffer, make([][]distribute.Run, len(p.Params)), make([]*comm.Comm, len(p.Params))}
	for i, param := range p.Params {
		runs, among, spread := p.Layout.Runs(buffer, param)
		s.runs[i] = runs
		if spread {
			s.among[i] = r.groups[among]
		}
	}
	return s
}

// visit calls move for each part of memory, which holds parameter i from an
// element on, that this rank has.
func (s *store) visit(i, offset int, memory []byte, move func(at int, part []byte) error) error {
	runs, size := s.runs[i], s.buffer.DType.Size()
	end := offset + len(memory)/size
	for _, run := range runs[sort.Search(len(runs), func(r int) bool { return runs[r].Start+runs[r].Len > offset }):] {
		from, to := max(offset, run.Start), min(end, run.Start+run.Len)
		if from >= to {
			break
		}
		if err := move(run.At+from-run.Start, memory[(from-offset)*size:(to-offset)*size]); err != nil {
			return err
		}
	}
	return nil
}

func (s *store) write(i, offset int, src []byte) error {
	return s.visit(i, offset, src, func(at int, part []byte) error { return s.executor.Write(s.buffer, at, part) })
}

// read is collective if the parameter is spread over ranks.
func (s *store) read(i, offset int, dst []byte) error {
	clear(dst)
	err := s.visit(i, offset, dst, func(at int, part []byte) error { return s.executor.Read(part, s.buffer, at) })
	if err != nil || s.among[i] == nil {
		return err
	}
	return merge(s.among[i], dst, s.buffer.Name)
}

// merge joins memory of which each rank has filled its own part and zeroed the
// rest. An integer sum keeps every bit.
func merge(group *comm.Comm, memory []byte, label string) error {
	return group.Do(context.Background(), &comm.Request{Kind: comm.AllReduce, Elem: comm.Int32, Data: memory, Label: label})
}
