package agree

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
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
	same, err := allSame(group, label, sha256.Sum256([]byte(text)))
	if err != nil || same {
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

// allSame reports whether all ranks have the same digest. With its complement
// beside it, the largest bytes are this rank's own only if no other rank's differ.
func allSame(group *comm.Comm, label string, digest [sha256.Size]byte) (bool, error) {
	var own []byte
	for _, b := range digest {
		own = append(own, b, ^b)
	}
	largest := bytes.Clone(own)
	err := reduce(group, label, comm.Max, comm.Uint8, largest)
	return bytes.Equal(largest, own), err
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
