package asm

import (
	"errors"
	"math/big"
	"slices"
)

// generalRegisters leaves out R18, which is the platform's, and Go's R27 and up.
var generalRegisters = []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 19, 20, 21, 22, 23, 24, 25, 26}

// allocate returns the processor's register for each of the function's. It
// colours the graph of conflicts in order of creation, and never spills.
func (f *Function) allocate() ([]int, error) {
	conflicts := f.conflicts()
	// Both sides of a copy become one register if they can, and the copy vanishes.
	leader := make([]int, len(conflicts))
	for r := range leader {
		leader[r] = r
	}
	find := func(r int) int {
		for leader[r] != r {
			r = leader[r]
		}
		return r
	}
	for _, i := range f.instrs {
		if !i.copies {
			continue
		}
		a, b := find(i.operands[0].register), find(i.operands[1].register)
		a, b = min(a, b), max(a, b)
		if b >= fixedVectors && a != b && !slices.ContainsFunc(conflicts[a], func(r int) bool { return find(r) == b }) {
			leader[b], conflicts[a] = a, append(conflicts[a], conflicts[b]...)
		}
	}

	physical := make([]int, len(conflicts))
	for r := range physical {
		if r < fixedVectors {
			physical[r] = r
			continue
		}
		if find(r) != r {
			physical[r] = physical[find(r)]
			continue
		}
		free := slices.Clone(generalRegisters)
		if f.isVector[r] {
			free = slices.Clone(physical[:fixedVectors])
		}
		for _, other := range conflicts[r] {
			if find(other) < r {
				free = slices.DeleteFunc(free, func(p int) bool { return p == physical[find(other)] })
			}
		}
		if len(free) == 0 {
			return nil, errors.New("it needs more registers than there are")
		}
		physical[r] = free[0]
	}
	return physical, nil
}

// conflicts lists, for each register, those of its kind that it cannot share with:
// one is written while the other's value is still wanted.
func (f *Function) conflicts() [][]int {
	conflicts, known := make([][]int, len(f.isVector)), map[[2]int]bool{}
	for n, live := range f.liveAfter() {
		i := f.instrs[n]
		for _, o := range i.operands {
			if o.writes {
				live.SetBit(live, o.register, 1)
			}
		}
		for _, o := range i.operands {
			for other := 0; o.writes && other < live.BitLen(); other++ {
				pair := [2]int{min(other, o.register), max(other, o.register)}
				if live.Bit(other) == 0 || other == o.register || f.isVector[other] != f.isVector[o.register] ||
					i.copies && other == i.operands[1].register || known[pair] {
					continue
				}
				known[pair] = true
				conflicts[other], conflicts[o.register] = append(conflicts[other], o.register), append(conflicts[o.register], other)
			}
		}
	}
	return conflicts
}

// liveAfter returns, for each instruction, a bit for each register whose value
// may be read after it. It goes backward until the loops' labels have settled.
func (f *Function) liveAfter() []*big.Int {
	after, atLabel := make([]*big.Int, len(f.instrs)), map[string]*big.Int{}
	for changed := true; changed; {
		changed = false
		live := new(big.Int)
		for n, i := range slices.Backward(f.instrs) {
			if i.stops {
				live.SetInt64(0)
			}
			if there := atLabel[i.target]; there != nil {
				live.Or(live, there)
			}
			after[n] = new(big.Int).Set(live)
			for _, o := range i.operands {
				if o.writes {
					live.SetBit(live, o.register, 0)
				}
			}
			for _, o := range i.operands {
				if o.reads {
					live.SetBit(live, o.register, 1)
				}
			}
			if i.label != "" && (atLabel[i.label] == nil || atLabel[i.label].Cmp(live) != 0) {
				atLabel[i.label], changed = after[n], true
			}
		}
	}
	return after
}
