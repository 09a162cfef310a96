package schedule

import "github.com/lockstep/lockstep/internal/program"

// sinkWaits moves each wait to just before the first real use of its result,
// past unrelated collectives and waits.
func sinkWaits(b *board) {
	s := slide{board: b, role: late, leader: program.Wait, ahead: b.after, behind: b.before, backwards: true}
	s.run(b.backlog)
}
