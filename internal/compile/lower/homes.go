package lower

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
)

// A home is memory that a value is wanted in: a gradient, or the inside of an
// Overlay or a collective.
type home struct {
	view program.Operand
	// adds means that the value may have to be added to what is there.
	adds bool
	// claim is called just before each write, and returns its mode.
	claim func() program.Mode
}

func overwrite() program.Mode { return program.Overwrite }

// place returns the output for n: its home, if it has one that the instruction
// can write to, or else fresh memory.
func (l *lowerer) place(n *ir.Node, suits func(view program.Operand, adds bool) bool, fresh func() program.Operand) program.Operand {
	if h, ok := l.homeOf(n); ok && suits(h.view, h.adds) {
		l.values[n.ID].delivered = true
		return h.view.With(h.claim())
	}
	l.values[n.ID].view = fresh()
	return l.values[n.ID].view
}

// homeOf follows n's only user, through views, to where n will end up.
func (l *lowerer) homeOf(n *ir.Node) (home, bool) {
	if len(l.users[n.ID]) != 1 {
		return home{}, false
	}
	user := l.users[n.ID][0]
	switch user.Op {
	case ir.Accumulate, ir.Overlay, ir.Collective:
		return l.homeIn(user, slices.Index(user.Args, n)), true
	case ir.Permute:
		h, ok := l.homeOf(user)
		if ok {
			h.view = h.view.Select(ir.Inverse(user.Axes))
		}
		return h, ok
	case ir.Reshape:
		h, ok := l.homeOf(user)
		if ok {
			h.view, ok = h.view.Reshape(n.Shape)
		}
		return h, ok
	}
	return home{}, false
}

// homeIn returns the home of the owner's argument i.
func (l *lowerer) homeIn(owner *ir.Node, i int) home {
	h, shape := *l.memoryOf(owner), owner.Args[i].Shape
	switch owner.Op {
	case ir.Overlay:
		h.view = cutOf(h.view, owner.Cuts[i], shape)
	case ir.Collective:
		h.view = ownPart(h.view, owner.Index, shape)
	}
	return h
}

// ownPart returns a rank's part of a collective's memory, which may be all of it.
func ownPart(whole program.Operand, rank int, shape []int) program.Operand {
	if slices.Equal(whole.Shape, shape) {
		return whole
	}
	return whole.Slice(0, rank*shape[0], 1, shape[0], 0)
}

func (l *lowerer) memoryOf(owner *ir.Node) *home {
	if l.homes[owner] != nil {
		return l.homes[owner]
	}
	var h *home
	switch owner.Op {
	case ir.Accumulate:
		gradient := owner.Port.Gradient
		h = &home{program.Contiguous(gradient, 0, owner.Shape...), true, func() program.Mode {
			if l.written[gradient] {
				return program.Add
			}
			l.written[gradient] = true
			return program.AddIfAccumulating
		}}
	case ir.Collective:
		shape := owner.Shape
		if owner.Exchange.Kind == program.ReduceScatter {
			shape = owner.Args[0].Shape
		}
		h = &home{view: l.temp(owner.DType, shape), claim: overwrite}
	default:
		h = l.overlayMemory(owner)
	}
	l.homes[owner] = h
	return h
}

// overlayMemory puts an Overlay in its own home, if it has one. Parts that tile
// it simply overwrite; others are added, after the first has cleared it.
func (l *lowerer) overlayMemory(n *ir.Node) *home {
	outer, inHome := l.homeOf(n)
	if !inHome {
		model := program.Contiguous(nil, 0, n.Shape...)
		if len(n.Shape) == 4 { // images stay channels-last, and heads stay merged
			model = l.layoutOf(n.Args[0], chainLimit)
		}
		outer = home{view: l.tempLike(n.DType, n.Shape, model), claim: overwrite}
	}
	l.values[n.ID] = value{view: outer.view, delivered: inHome}
	adds, begun := outer.adds || !tiles(n), false
	return &home{outer.view, adds, func() program.Mode {
		if !begun {
			begun = true
			if mode := outer.claim(); adds && mode != program.Add {
				l.emit(program.Fill(outer.view.With(mode), 0))
			}
		}
		if adds {
			return program.Add
		}
		return program.Overwrite
	}}
}

// tiles reports whether an Overlay's parts, in any order, cover it exactly once.
func tiles(n *ir.Node) bool {
	axis, lengths := n.Cuts[0].Axis, map[int]int{}
	for i, cut := range n.Cuts {
		if cut != (ir.Cut{Axis: axis, Start: cut.Start, Step: 1}) {
			return false
		}
		lengths[cut.Start] = n.Args[i].Shape[axis]
	}
	end, parts := 0, 0
	for ; lengths[end] > 0; parts++ {
		end += lengths[end]
	}
	return end == n.Shape[axis] && parts == len(n.Cuts)
}

// collect copies those arguments of an owner that were not computed in place.
func (l *lowerer) collect(owner *ir.Node) {
	for i, arg := range owner.Args {
		if !l.values[arg.ID].delivered {
			h := l.homeIn(owner, i)
			l.copyInto(h.view.With(h.claim()), arg)
		}
	}
}

func (l *lowerer) lowerCollective(n *ir.Node) {
	l.collect(n)
	whole, exchange := l.memoryOf(n).view, n.Exchange
	collective := &program.Collective{Kind: exchange.Kind, Scope: exchange.Scope, Mean: exchange.Mean, Name: n.Label}
	start, wait := program.Exchange(collective, program.Contiguous(whole.Buffer, 0, whole.Count()))
	l.emit(start)
	l.emit(wait)
	if exchange.Deferred {
		start.Phase, wait.Phase = program.Sync, program.Sync
	}
	l.values[n.ID].view = ownPart(whole, n.Index, n.Shape)
}
