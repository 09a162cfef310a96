// Package dealing finds ranks whose samplers shuffle differently, so that some
// samples are dealt twice and others never. A sampler knows no machine, so the
// process remembers its latest shuffles, and machines compare those.
package dealing

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
)

// Shuffle is what decides a sampler's order, and whose part it deals.
type Shuffle struct {
	Rank, World, Samples int
	Seed                 uint64
}

const (
	remembered = 64 // by the process
	compared   = 8  // for each rank
	cells      = 3  // of a shuffle in the table: its samples, and the halves of its seed
)

type use struct {
	Shuffle
	at uint64
}

var history struct {
	sync.Mutex
	uses  []use // the latest comes last
	clock uint64
}

// Note records that a sampler has dealt from a shuffle.
func Note(s Shuffle) {
	history.Lock()
	defer history.Unlock()
	history.uses = slices.DeleteFunc(history.uses, func(u use) bool { return u.Shuffle == s })
	if len(history.uses) == remembered {
		history.uses = slices.Delete(history.uses, 0, 1)
	}
	history.clock++
	history.uses = append(history.uses, use{s, history.clock})
}

// Watch compares the shuffles that were dealt to one machine's replicas since it was made.
type Watch struct {
	rank, world int
	since       uint64
	table       *agree.Table
	own         [compared * cells]float64
}

// NewWatch starts to watch samplers that deal to the given rank of that many
// replicas. Others, such as one for a rank's own files, may differ as they like.
func NewWatch(rank, replicas int) *Watch {
	history.Lock()
	defer history.Unlock()
	return &Watch{rank: rank, world: replicas, since: history.clock}
}

// Check is collective. It fails on all ranks if two of them have shuffled a
// data set of one size and share no seed for it. Sharing one is enough, since a
// rank that reads ahead may already have begun its next sampler.
func (w *Watch) Check(group *comm.Comm) error {
	if w.world == 1 {
		return nil
	}
	if w.table == nil {
		w.table = agree.NewTable(group, "the comparison of samplers", len(w.own))
	}
	w.collect()
	if err := w.table.Exchange(w.own[:]...); err != nil {
		return err
	}
	first := 0
	for first < group.WorldSize()-1 && w.table.Row(first)[0] == 0 {
		first++
	}
	for rank := first + 1; rank < group.WorldSize(); rank++ {
		if ours, theirs := conflict(w.table.Row(first), w.table.Row(rank)); ours != nil {
			return fmt.Errorf("the samplers of %d samples have different seeds, %d on rank %d and %d on rank %d, so some samples are dealt twice "+
				"and others never; give NewSampler the same seed on every rank", int(ours[0]), seedOf(ours), first, seedOf(theirs), rank)
		}
	}
	return nil
}

func (w *Watch) collect() {
	history.Lock()
	defer history.Unlock()
	clear(w.own[:])
	row := w.own[:0]
	for _, u := range slices.Backward(history.uses) {
		if u.at > w.since && u.Rank == w.rank && u.World == w.world && len(row) < len(w.own) {
			row = append(row, float64(u.Samples), float64(u.Seed>>32), float64(uint32(u.Seed)))
		}
	}
}

func seedOf(shuffle []float64) uint64 { return uint64(shuffle[1])<<32 | uint64(shuffle[2]) }

// conflict returns a shuffle from each row, if they have a size for which they share none.
func conflict(a, b []float64) (ours, theirs []float64) {
	// A full row may have lost the shuffle that they shared.
	if a[len(a)-cells] != 0 || b[len(b)-cells] != 0 {
		return nil, nil
	}
	for i := 0; a[i] != 0; i += cells {
		for j := 0; b[j] != 0; j += cells {
			if a[i] == b[j] && !shareSeed(a, b, a[i]) {
				return a[i:], b[j:]
			}
		}
	}
	return nil, nil
}

func shareSeed(a, b []float64, samples float64) bool {
	for i := 0; a[i] != 0; i += cells {
		for j := 0; b[j] != 0; j += cells {
			if a[i] == samples && slices.Equal(a[i:i+cells], b[j:j+cells]) {
				return true
			}
		}
	}
	return false
}
