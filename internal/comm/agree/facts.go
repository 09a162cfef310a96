package agree

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/comm"
)

// Difference is the first fact in which a rank departs from rank 0. A fact that
// one of the two lacks is empty.
type Difference struct {
	Rank, Index      int
	Theirs, RankZero string
}

// Compare checks that all ranks state the same facts. It sends only a digest
// unless they do not. A rank that could not gather its facts gives the reason
// instead, which becomes the error of every rank.
func Compare(group *comm.Comm, label string, facts []string, failure error) (*Difference, error) {
	const separator, failed = "\x00", "\x01"
	text := strings.Join(facts, separator)
	if failure != nil {
		text = failed + failure.Error()
	}
	digest := sha256.Sum256([]byte(text))
	digests, err := gatherEqual(group, label, digest[:])
	if err != nil || !slices.ContainsFunc(digests, func(theirs []byte) bool { return !bytes.Equal(theirs, digest[:]) }) {
		return nil, cmp.Or(failure, err)
	}
	texts, err := Gather(group, label, []byte(text))
	if err != nil || failure != nil {
		return nil, cmp.Or(failure, err)
	}
	lists := make([][]string, len(texts))
	for rank := range texts {
		theirs := string(texts[rank])
		if reason, ok := strings.CutPrefix(theirs, failed); ok {
			return nil, fmt.Errorf("rank %d: %s", rank, reason)
		}
		lists[rank] = strings.Split(theirs, separator)
	}
	for rank, list := range lists {
		for i := range max(len(list), len(lists[0])) {
			if d := (Difference{rank, i, at(list, i), at(lists[0], i)}); d.Theirs != d.RankZero {
				return &d, nil
			}
		}
	}
	return nil, nil
}

func at(list []string, i int) string {
	if i < len(list) {
		return list[i]
	}
	return ""
}

func (d *Difference) String() string {
	return fmt.Sprintf("rank %d has %s where rank 0 has %s", d.Rank, cmp.Or(d.Theirs, "nothing more"), cmp.Or(d.RankZero, "nothing more"))
}
