package link

import "time"

// longestTick is the most that counts between two ticks.
const longestTick = 2 * time.Second

// Stopwatch measures a wait during which it is ticked often. Time in which it
// is not hardly counts, so a job that was suspended can resume.
type Stopwatch struct {
	last    time.Time
	elapsed time.Duration
}

// Tick adds the time since the last tick. The first one after Reset adds nothing.
func (s *Stopwatch) Tick() {
	now := time.Now()
	if !s.last.IsZero() {
		s.elapsed += min(now.Sub(s.last), longestTick)
	}
	s.last = now
}

// Elapsed returns the time counted since Reset.
func (s *Stopwatch) Elapsed() time.Duration { return s.elapsed }

// Reset starts again from zero.
func (s *Stopwatch) Reset() { *s = Stopwatch{} }
