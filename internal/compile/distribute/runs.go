package distribute

import "github.com/lockstep/lockstep/internal/program"

// Run says that Len elements of a parameter, from Start on, lie at At in a buffer.
type Run struct{ Start, Len, At int }

// Runs returns, in order, what this rank holds of a whole, undivided parameter in
// Weights or one of MomentBuffers. If spread, the ranks of among together hold
// each element once.
func (l *Layout) Runs(buffer *program.Buffer, p *Param) (runs []Run, among program.Scope, spread bool) {
	runs, among, spread = []Run{{0, p.Len(), p.Offset}}, program.Partners, p.Divided
	if l.Sharding != ShardNone && buffer != l.flat.weights {
		runs, among, spread = nil, l.owners(program.World), true
		for _, b := range l.bucketsOf[p] {
			for s := range segments([]*Param{p}, b.OwnLo, b.OwnHi) {
				runs = append(runs, Run{s.Start, s.Len, b.inShard(s.flat())})
			}
		}
	}
	if p.Divided {
		runs = l.inWhole(runs, p)
	}
	return runs, among, spread
}

// inWhole places runs of a partner's part in the whole matrix. There the partners
// take turns: with all their rows at once, or with their columns of each row.
func (l *Layout) inWhole(runs []Run, p *Param) (placed []Run) {
	partner, turn := l.Scopes[program.Partners], p.Len()
	if p.Axis == 1 {
		turn = p.Port.Shape[1]
	}
	for _, run := range runs {
		for run.Len > 0 {
			round, within := run.Start/turn, run.Start%turn
			n := min(run.Len, turn-within)
			placed = append(placed, Run{(round*partner.Size+partner.Rank)*turn + within, n, run.At})
			run = Run{run.Start + n, run.Len - n, run.At + n}
		}
	}
	return placed
}
