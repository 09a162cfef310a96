package ddp

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/state"
)

func init() {
	state.OfMachine = func(vm gorgonia.VM) (state.Machine, gorgonia.Solver) {
		if m, ok := vm.(*Machine); ok && m != nil {
			return m.inside(), m.inside().Solver()
		}
		return nil, nil
	}
}
