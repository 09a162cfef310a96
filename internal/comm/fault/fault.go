// Package fault defines the one error type by which a group fails, and its
// causes. Package allreduce gives both their public names.
package fault

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The causes. Package allreduce documents them.
var (
	ErrAborted           = errors.New("a rank aborted the group")
	ErrPeerLost          = errors.New("a rank has left the group")
	ErrPeerTimeout       = errors.New("a rank has stopped answering")
	ErrMismatch          = errors.New("the ranks disagree")
	ErrJoinTimeout       = errors.New("a rank did not join in time")
	ErrDuplicateRank     = errors.New("two processes claim one rank")
	ErrRefused           = errors.New("the job refused a rank")
	ErrListen            = errors.New("a rank cannot listen on its port")
	ErrClosed            = errors.New("the group is closed")
	ErrCollectiveTimeout = errors.New("a collective waited too long for a rank")
	ErrCorrupted         = errors.New("data was altered between two ranks")
)

// causes gives each cause its number on the wire.
var causes = []error{
	ErrAborted, ErrPeerLost, ErrPeerTimeout, ErrMismatch, ErrJoinTimeout,
	ErrDuplicateRank, ErrRefused, ErrListen, ErrClosed, ErrCollectiveTimeout, ErrCorrupted,
}

// Error says which rank made a group fail, and why.
type Error struct {
	// Rank is the job-wide rank at fault, which need not be the one that reports it.
	Rank int
	// Cause is one of the Err variables.
	Cause error

	detail error
}

// New returns an Error whose text is formatted as by fmt.Errorf. The text should name the rank.
func New(rank int, cause error, format string, args ...any) *Error {
	return &Error{Rank: rank, Cause: cause, detail: fmt.Errorf(format, args...)}
}

// Error returns a message that names the rank and the cause.
func (e *Error) Error() string {
	if e.detail == nil {
		return fmt.Sprintf("rank %d: %v", e.Rank, e.Cause)
	}
	return e.detail.Error()
}

// Unwrap returns Cause and, on the rank where it arose, the underlying error.
func (e *Error) Unwrap() []error {
	if e.detail == nil {
		return []error{e.Cause}
	}
	return []error{e.Cause, e.detail}
}

// ListRanks writes "rank 3" or "ranks 1, 4, 5", leaving out all but the first few.
func ListRanks(ranks []int) string {
	const most = 16
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	text := "ranks " + strings.ReplaceAll(strings.Trim(fmt.Sprint(ranks[:min(len(ranks), most)]), "[]"), " ", ", ")
	if len(ranks) > most {
		text += fmt.Sprintf(" and %d more", len(ranks)-most)
	}
	return text
}

// Report is an Error as it travels between ranks.
type Report struct {
	Rank  int
	Cause int
	Text  string
}

// MaxText bounds the text of a Report.
const MaxText = 4096

// Encode prepares e for another rank.
func Encode(e *Error) *Report {
	text := e.Error()
	if len(text) > MaxText {
		text = strings.ToValidUTF8(text[:MaxText], "")
	}
	return &Report{Rank: e.Rank, Cause: slices.Index(causes, e.Cause), Text: text}
}

// Decode rebuilds the Error. An unknown cause becomes ErrAborted.
func (r *Report) Decode() *Error {
	cause := ErrAborted
	if r.Cause >= 0 && r.Cause < len(causes) {
		cause = causes[r.Cause]
	}
	return &Error{Rank: r.Rank, Cause: cause, detail: errors.New(r.Text)}
}
