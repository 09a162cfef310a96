package solvers

import (
	"sync"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/values"
)

// Idle makes the Step of one of Gorgonia's solvers cost next to nothing, for
// when a machine's plan makes the update and the program still calls Step. The
// solver's arithmetic is skipped, and all its clones are one block of zeros.
// The program's own use of the same tensors is the standard engine's.
type Idle struct{ engine *idleEngine }

// NewIdle idles the solvers of a kind.
func NewIdle(kind string) *Idle {
	e := &idleEngine{solver: GorgoniaName(kind), unused: map[uintptr]bool{}}
	e.runner = e
	return &Idle{engine: e}
}

// Equip gives a parameter's weight and gradient the idle engine, after every
// training run. Where the machine shows no gradient, the solver gets a hollow one.
func (i *Idle) Equip(param *gorgonia.Node) {
	gradient, err := param.Grad()
	if err != nil {
		gradient = values.Like(param.Value()).Hollow()
		gorgonia.WithGrad(gradient)(param)
	}
	equip(param.Value(), i.engine)
	equip(gradient, i.engine)
	if dense, isDense := gradient.(*tensor.Dense); isDense {
		i.engine.mu.Lock()
		i.engine.unused[block(dense.Raw).Uintptr()] = true
		i.engine.mu.Unlock()
	}
}

// End lets solvers work on the tensors again.
func (i *Idle) End() {
	i.engine.mu.Lock()
	defer i.engine.mu.Unlock()
	i.engine.ended, i.engine.zeros, i.engine.unused = true, nil, nil
}

type idleEngine struct {
	arithmetic
	solver string

	mu     sync.Mutex
	ended  bool
	zeros  []byte
	unused map[uintptr]bool // the addresses of gradients that the solver has not met since they were written

	handover handover
}

// isIdling must be called with the lock held.
func (e *idleEngine) isIdling(caller *Stepper) bool {
	return !e.ended && caller != nil && caller.Name == e.solver
}

func (e *idleEngine) run(c call) (tensor.Tensor, bool, error) {
	caller := callingSolver().solver
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.isIdling(caller) {
		return nil, false, nil
	}
	// A weight that the program has just replaced has another engine, which must find nothing to add.
	dense, isDense := c.a.(*tensor.Dense)
	if isDense && e.unused[block(dense.Raw).Uintptr()] {
		clear(dense.Raw)
		e.unused[block(dense.Raw).Uintptr()] = false
	}
	options := tensor.ParseFuncOpts(c.opts...)
	if into, _ := options.IncrReuse(); into != nil {
		return into, true, nil
	}
	if !options.Safe() {
		return c.a, true, nil
	}
	// The solver gives a new tensor back to the pool, so it must not be the operand.
	result := values.Like(c.a).Hollow().(*tensor.Dense)
	if isDense {
		result.Raw = e.zerosOf(len(dense.Raw))
	}
	tensor.WithEngine(e)(result)
	return result, true, nil
}

func (e *idleEngine) zerosOf(bytes int) []byte {
	if len(e.zeros) < bytes {
		e.zeros = make([]byte, bytes)
	}
	return e.zeros[:bytes]
}

// NonStdAlloc makes the tensor package call Alloc.
func (e *idleEngine) NonStdAlloc() {}

func (e *idleEngine) Alloc(size int64) (tensor.Memory, error) {
	caller := callingSolver().solver
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.isIdling(caller) {
		return block(e.zerosOf(int(size))), nil
	}
	return e.handover.begin(make(block, size)), nil
}

func (e *idleEngine) Memcpy(dst, src tensor.Memory) error {
	caller := callingSolver().solver
	e.mu.Lock()
	idling := e.isIdling(caller)
	e.mu.Unlock()
	if idling {
		return nil
	}
	defer e.handover.end(dst)
	return e.StdEng.Memcpy(dst, src)
}
