package distribute

import (
	"slices"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// job runs the programs of several ranks in one process, with the CPU's kernels
// and collectives that are plain loops.
type job struct {
	hosts    []int
	partners int

	mutex    sync.Mutex
	meetings map[[2]int]*meeting
}

// meeting is a collective that some of its ranks have reached.
type meeting struct {
	vectors [][]byte
	arrived int
	done    chan struct{}
}

func (j *job) members(scope program.Scope, rank int) (members []int) {
	for other, host := range j.hosts {
		replica, local := other%j.partners == rank%j.partners, host == j.hosts[rank]
		if [...]bool{replica, other/j.partners == rank/j.partners, true, local, local && replica}[scope] {
			members = append(members, other)
		}
	}
	return members
}

func (j *job) scopes(rank int) (scopes [program.ScopeCount]Member) {
	for scope := range program.ScopeCount {
		members := j.members(scope, rank)
		scopes[scope] = Member{slices.Index(members, rank), len(members)}
	}
	return scopes
}

func (j *job) meet(t *testing.T, rank int, c *program.Collective, dtype prim.DType, vector []byte) {
	members := j.members(c.Scope, rank)
	key := [2]int{int(c.Scope), members[0]}
	j.mutex.Lock()
	if j.meetings[key] == nil {
		j.meetings[key] = &meeting{vectors: make([][]byte, len(members)), done: make(chan struct{})}
	}
	m := j.meetings[key]
	m.vectors[slices.Index(members, rank)], m.arrived = vector, m.arrived+1
	if m.arrived == len(members) {
		delete(j.meetings, key)
		if slices.ContainsFunc(m.vectors, func(other []byte) bool { return len(other) != len(vector) }) {
			t.Errorf("the ranks disagree on the length of %s", c.Name)
		} else {
			combine(c, dtype, m.vectors)
		}
		close(m.done)
	}
	j.mutex.Unlock()
	<-m.done
}

// combine leaves garbage wherever a reduce-scatter promises nothing, except that zeros stay zeros.
func combine(c *program.Collective, dtype prim.DType, vectors [][]byte) {
	part := len(vectors[0]) / len(vectors)
	if c.Kind == program.AllGather {
		for owner, from := range vectors {
			for _, to := range vectors {
				copy(to[owner*part:][:part], from[owner*part:])
			}
		}
		return
	}
	for i := range len(vectors[0]) / dtype.Size() {
		sum := 0.0
		for _, vector := range vectors {
			sum += dtype.Get(vector, i)
		}
		if c.Mean {
			sum /= float64(len(vectors))
		}
		for rank, vector := range vectors {
			dtype.Set(vector, i, sum)
			if c.Kind == program.ReduceScatter && i*dtype.Size()/part != rank {
				dtype.Set(vector, i, 1e30*sum)
			}
		}
	}
}

// process is one rank's memory.
type process struct {
	*testing.T
	job    *job
	rank   int
	device device.Device
	blocks map[*program.Buffer]*device.Block
}

// each runs the body on every rank at once.
func (j *job) each(t *testing.T, body func(p *process)) {
	j.meetings = map[[2]int]*meeting{}
	var ranks sync.WaitGroup
	for rank := range j.hosts {
		ranks.Go(func() {
			p := &process{t, j, rank, cpu.New(1), map[*program.Buffer]*device.Block{}}
			defer p.device.Close()
			body(p)
		})
	}
	ranks.Wait()
}

func (p *process) memory(buffer *program.Buffer) []byte {
	if p.blocks[buffer] == nil {
		p.blocks[buffer] = &device.Block{Host: prim.Bytes(make([]float64, buffer.Len))[:buffer.Bytes()], Size: buffer.Bytes()}
	}
	return p.blocks[buffer].Host
}

func (p *process) floats(buffer *program.Buffer) []float64 { return prim.As[float64](p.memory(buffer)) }

// run does what the executor does, but finishes each collective at its start.
func (p *process) run(instrs program.Program, step program.Step, sync, idle bool) {
	for buffer := range p.blocks {
		if buffer.Class == program.Temp {
			delete(p.blocks, buffer)
		}
	}
	for _, in := range instrs {
		skipped := [...]bool{idle && in.Collective == nil, idle && in.Collective == nil, !sync, false, !idle}[in.Phase]
		if skipped || in.Op == program.Wait {
			continue
		}
		var args []*device.Arg
		var views [][]byte
		for operand := range in.Operands() {
			if p.blocks[operand.Buffer] == nil && operand.Buffer.Class == program.Temp {
				for i := range p.memory(operand.Buffer) { // the arena is never clean
					p.memory(operand.Buffer)[i] = 0xff
				}
			}
			size := operand.DType().Size()
			views = append(views, p.memory(operand.Buffer)[operand.Offset*size:][:operand.Span()*size])
			args = append(args, &device.Arg{Block: p.blocks[operand.Buffer], Offset: operand.Offset * size})
		}
		if err := p.launch(in, &step, args, views); err != nil {
			p.Errorf("%v: %v", in, err)
		}
	}
}

func (p *process) launch(in *program.Instr, step *program.Step, args []*device.Arg, views [][]byte) error {
	if in.Op == program.Start {
		vector, dtype := views[len(in.In)], in.Out[0].DType()
		if len(in.In) > 0 {
			vector = vector[:int(prim.As[int64](views[0])[0])*dtype.Size()]
		}
		p.job.meet(p.T, p.rank, in.Collective, dtype, vector)
		return nil
	}
	kernel, err := p.device.Compile(in, args)
	if err == nil {
		kernel.Launch(step)
	}
	return err
}
