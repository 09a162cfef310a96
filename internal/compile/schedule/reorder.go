package schedule

import "github.com/lockstep/lockstep/internal/program"

// hoistStarts moves each collective's start as early as it can go, with the
// cheap instructions that only serve it.
func hoistStarts(b *board) {
	s := slide{board: b, role: early, leader: program.Start, ahead: b.before, behind: b.after}
	s.run(b.prefetch)
}
