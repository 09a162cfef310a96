package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/lockstep/lockstep/internal/comm/rendezvous"
)

// Exit is how one rank ended.
type Exit struct {
	Rank int
	// Code is its exit status, or 128 plus the signal that killed it.
	Code int
	// How follows the rank's name in a sentence: "exited with status 3".
	How string
	// Told is set if the launcher ended the rank because another had failed.
	Told bool

	signalled bool
	lastWords []string
}

// Failure is a job's failure. Its Exit is that of the first cause.
type Failure struct {
	Exit
	// All has every rank of this host, in order of exit.
	All []Exit

	report string // what the group said of it, where the rank's own exit says nothing
}

// Error names the first cause, and repeats its last words.
func (f *Failure) Error() string {
	text := fmt.Sprintf("rank %d %s", f.Rank, f.How)
	if f.report != "" {
		return text + ", after this: " + f.report
	}
	if len(f.lastWords) == 0 {
		return text
	}
	return text + "; it said:\n  " + strings.Join(f.lastWords, "\n  ")
}

// ExitCode returns the status with which to exit after Run has returned err, following the shell's customs.
func ExitCode(err error) int {
	var failure *Failure
	switch {
	case err == nil:
		return 0
	case errors.As(err, &failure):
		return failure.Code
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
		return 127
	case errors.Is(err, fs.ErrPermission):
		return 126
	}
	return 1
}

func (p *process) exit() Exit {
	state := p.command.ProcessState
	e := Exit{Rank: p.rank, Code: state.ExitCode(), Told: p.told, lastWords: p.lastWords.lines}
	e.How = fmt.Sprintf("exited with status %d", e.Code)
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		e.Code, e.signalled = 128+int(status.Signal()), true
		e.How = fmt.Sprintf("was killed by signal %d (%v)", status.Signal(), status.Signal())
	}
	return e
}

// verdict finds the first cause. The first rank to exit is often a mere witness:
// it learns of a peer's trouble, and is gone, before that peer has finished dying.
func (a *attempt) verdict(server *rendezvous.Server) error {
	failure := new(Failure)
	var suspects []Exit
	for _, p := range a.ended {
		e := p.exit()
		failure.All = append(failure.All, e)
		if e.Code != 0 && !e.Told {
			suspects = append(suspects, e)
		}
	}
	if len(suspects) == 0 {
		return nil
	}
	failure.Exit = suspects[max(slices.IndexFunc(suspects, func(e Exit) bool { return e.signalled }), 0)]
	if server == nil || failure.signalled {
		return failure
	}
	if reported := server.FirstFailure(); reported != nil {
		if at := slices.IndexFunc(suspects, func(e Exit) bool { return e.Rank == reported.Rank }); at >= 0 {
			failure.Exit = suspects[at]
		} else {
			failure.report = reported.Error()
		}
	}
	return failure
}
