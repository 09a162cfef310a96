package state

import "gorgonia.org/gorgonia"

// OfMachine opens a *ddp.Machine, and gives the optimizer in its plan, if any.
// Package ddp sets it.
var OfMachine func(gorgonia.VM) (Machine, gorgonia.Solver)
