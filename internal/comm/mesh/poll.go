package mesh

import (
	"maps"
	"slices"
	"time"
)

// A poll asks every rank what it has done about one collective. It is for
// naming the rank that is late or at odds, which need not be a neighbour.
//
// Questions and answers spread from neighbour to neighbour. Each rank passes on
// only the first few answers of a kind, so the traffic does not grow with the
// square of the job, while an answer that few ranks give reaches all.

const (
	// AnswersOfAKind is how many ranks with the same answer a poll lists.
	AnswersOfAKind = 8
	mostAnswers    = 8 * AnswersOfAKind
	// pollMemory is how long a poll is remembered, so that an echo does not start it again.
	pollMemory = 5 * time.Minute
)

// Question names a collective.
type Question struct {
	Group string
	// Counter is 0 for the group's own queue, or else the number of a counter that ranks keep in it.
	Counter int
	Seq     uint64
}

// Answer is what one rank has done.
type Answer struct {
	Rank int
	// Kind is equal for ranks that agree, and empty if the rank has not started the collective.
	Kind string
	Text string
}

// ballot carries a question, or an answer to it.
type ballot struct {
	Question
	Round  int
	Answer *Answer
}

type poll struct {
	round   int
	opened  time.Time
	answers []Answer
}

// Poll returns the answers, in rank order, once there are so many or the time is up.
// It joins a round on the same question that is no older than life. A new round
// drops the answers that are still on their way.
func (m *Mesh) Poll(q Question, ranks int, limit, life time.Duration) []Answer {
	m.mu.Lock()
	round := 1
	if known := m.polls[q]; known != nil {
		round = known.round
		if time.Since(known.opened) > life {
			round++
		}
	}
	m.mu.Unlock()
	m.count(ballot{Question: q, Round: round})
	// Another rank may open a new round meanwhile, in which the late are again the last to answer.
	heard := map[int]Answer{}
	for deadline := time.Now().Add(limit); ; time.Sleep(2 * time.Millisecond) {
		m.mu.Lock()
		for _, answer := range m.polls[q].answers {
			heard[answer.Rank] = answer
		}
		m.mu.Unlock()
		if len(heard) >= ranks || time.Now().After(deadline) || m.life.Err() != nil {
			return slices.SortedFunc(maps.Values(heard), func(a, b Answer) int { return a.Rank - b.Rank })
		}
	}
}

// count takes in a ballot, and passes it on if it says anything new.
func (m *Mesh) count(b ballot) {
	m.mu.Lock()
	p := m.polls[b.Question]
	opens := p == nil || p.round < b.Round
	if opens {
		maps.DeleteFunc(m.polls, func(_ Question, old *poll) bool { return time.Since(old.opened) > pollMemory })
		p = &poll{round: b.Round, opened: time.Now()}
		m.polls[b.Question] = p
	}
	adds := b.Round == p.round && b.Answer != nil && p.add(*b.Answer)
	m.mu.Unlock()
	if opens || adds {
		m.gossip(news{Ballot: &b})
	}
	if opens {
		go func() { // Answer may take a moment, and heartbeats must be read meanwhile
			answer, concerned := m.Answer(b.Question)
			if concerned {
				m.count(ballot{b.Question, b.Round, &answer})
			}
		}()
	}
}

func (p *poll) add(answer Answer) bool {
	alike := 0
	for _, known := range p.answers {
		if known.Rank == answer.Rank {
			return false
		}
		if known.Kind == answer.Kind {
			alike++
		}
	}
	if alike == AnswersOfAKind || len(p.answers) == mostAnswers {
		return false
	}
	p.answers = append(p.answers, answer)
	return true
}
