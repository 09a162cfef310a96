package engine

import (
	"runtime"
	"sync"
	"weak"

	"gorgonia.org/gorgonia"
)

// A parameter has one gradient, as on the tape, but every machine that trains
// it has buckets of its own. The ledger says in whose memory the sum now lies,
// and at which weights it was taken. It keeps no graph alive.
var ledger sync.Map // from weak.Pointer[gorgonia.Node] to *account

// account is the ledger's entry for one parameter.
type account struct {
	// memory is nil if no gradient is waiting for a solver.
	memory []byte
	at     mark
	// loss is the ID of the node that was differentiated last.
	loss int64
	// lease is that of the machine whose memory the parameter shows as its Grad, if ranks share that memory.
	lease *lease
}

func accountOf(param *gorgonia.Node) *account {
	key := weak.Make(param)
	entry, known := ledger.LoadOrStore(key, &account{})
	if !known {
		runtime.AddCleanup(param, func(key weak.Pointer[gorgonia.Node]) { ledger.Delete(key) }, key)
	}
	return entry.(*account)
}

// isElsewhere reports whether a gradient is waiting in other memory than the given.
func (a *account) isElsewhere(own []byte) bool { return a.memory != nil && &a.memory[0] != &own[0] }

// mark recognises the value of a weight.
type mark struct {
	sample, whole uint32
	hasWhole      bool
}

// markOf reads all of the value only if thorough is set.
func (d *digester) markOf(v gorgonia.Value, thorough bool) mark {
	m := mark{sample: d.sample(v), hasWhole: thorough}
	if thorough {
		m.whole = d.of(v)
	}
	return m
}

func (m mark) differs(other mark) bool {
	return m.sample != other.sample || m.hasWhole && other.hasWhole && m.whole != other.whole
}
