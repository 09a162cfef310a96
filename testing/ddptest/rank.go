package ddptest

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
)

const taskVariable = "LOCKSTEP_DDPTEST_TASK"

// task tells a rank which call of Run it is for.
type task struct {
	Test    string
	Call    int
	Dirs    map[string]string
	Results string // a directory for each rank's outcome
}

// The outcomes. A rank that leaves none did not get to the end of the body.
const (
	passed  = "passed"
	skipped = "skipped"
	failed  = "failed"
)

// assignment returns this process's task, or nil if it is not a rank.
var assignment = sync.OnceValue(func() *task {
	var given task
	if json.Unmarshal([]byte(os.Getenv(taskVariable)), &given) != nil {
		return nil
	}
	return &given
})

func (k *task) outcomeFile(rank int) string {
	return filepath.Join(k.Results, "outcome."+strconv.Itoa(rank))
}

// perform runs the body, and does not return.
func (k *task) perform(t *testing.T, body func(*testing.T, *allreduce.Group)) {
	t.Helper()
	group, err := allreduce.Default()
	if err != nil {
		t.Fatal(err)
	}
	returned := false
	// Cleanups run last to first, so those of the body may still use the group.
	t.Cleanup(func() {
		outcome := failed
		switch {
		case t.Failed():
		case returned:
			outcome = passed
		case t.Skipped():
			outcome = skipped
		}
		if err := os.WriteFile(k.outcomeFile(group.Rank()), []byte(outcome), 0o600); err != nil {
			t.Error(err)
		}
		if err := group.Close(); err != nil {
			t.Error(err)
		}
	})
	body(t, group)
	returned = true
	t.SkipNow() // the rest of the test belongs to the process that started this one
}
