package mesh

import (
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm/rendezvous"
)

func TestOnlyOverloadedMachinesStretchTheTimeout(t *testing.T) {
	on := func(machine string, ranks int, cores byte) []rendezvous.Member {
		return slices.Repeat([]rendezvous.Member{{Machine: machine, Cores: []byte{cores}}}, ranks)
	}
	for name, c := range map[string]struct {
		members []rendezvous.Member
		want    time.Duration
	}{
		"32 on two cores":        {on("a", 32, 0b11), 1},
		"256 on two cores":       {on("a", 256, 0b11), 8},
		"bound to unlike cores":  {slices.Concat(on("a", 32, 0b01), on("a", 32, 0b10)), 2},
		"one overloaded machine": {slices.Concat(on("a", 64, 0b1), on("b", 64, 0xff)), 4},
	} {
		if got := slowdown(c.members); got != c.want {
			t.Errorf("%s: the factor is %d, want %d", name, got, c.want)
		}
	}
}

func TestRareAnswerSurvivesACommonOne(t *testing.T) {
	var p poll
	for rank := range 1000 {
		p.add(Answer{Rank: rank, Kind: "usual"})
	}
	if !p.add(Answer{Rank: 1000}) || p.add(Answer{Rank: 1000}) || len(p.answers) != AnswersOfAKind+1 {
		t.Errorf("the poll holds %v", p.answers)
	}
}

// A rank's answer must count although another rank opens a new round before the poll ends.
func TestPollKeepsTheAnswersOfEveryRound(t *testing.T) {
	m := &Mesh{life: t.Context(), polls: map[Question]*poll{}}
	m.Answer = func(Question) (Answer, bool) { return Answer{}, false }
	var q Question
	m.count(ballot{q, 1, &Answer{Rank: 3}})
	time.AfterFunc(time.Second, func() { m.count(ballot{q, 2, &Answer{Rank: 5, Kind: "started"}}) })
	if got := m.Poll(q, 2, 20*time.Second, time.Minute); len(got) != 2 || got[0].Rank != 3 {
		t.Errorf("the poll has the answers %v, want those of ranks 3 and 5", got)
	}
}

func TestDepartureKeepsTheLowestCountOfTheFirstRank(t *testing.T) {
	told := 0
	m := &Mesh{}
	m.Departed = func() { told++ }
	for _, report := range [][2]int{{5, 2}, {5, 1}, {5, 3}, {5, 1}, {7, 0}} {
		m.noteDeparture(&Departure{Rank: report[0], Started: map[string]uint64{"world": uint64(report[1])}})
	}
	if got := m.FirstDeparture(); got.Rank != 5 || got.Started["world"] != 1 || told != 2 {
		t.Errorf("the departure is %+v after %d pieces of news, want rank 5 at 1 after 2", got, told)
	}
}
