package ddptest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/launch"
)

// grace is how long ranks get to report their own failures after the first.
const grace = 5 * time.Second

// startDir is where go test started this process, whatever a test has changed to since.
var startDir, _ = os.Getwd()

// supervise runs the ranks of one call of Run, and reports on them.
func supervise(t *testing.T, n, call int, s settings) {
	t.Helper()
	TempDir(t) // the body may ask for it
	k := &task{Test: t.Name(), Call: call, Dirs: sharedDirs(), Results: t.TempDir()}
	config, err := k.job(t, n, s)
	if err != nil {
		t.Fatal(err)
	}
	outputs := make([]bytes.Buffer, n)
	config.Capture = func(rank int) io.Writer { return &outputs[rank] }
	if s.backend == allreduce.MPI {
		err = runUnderMPI(t, config, k.Results)
	} else {
		err = launch.Run(context.Background(), config)
	}
	var failure *launch.Failure
	if err != nil && !errors.As(err, &failure) {
		t.Error(err)
	}
	bad, skip := err != nil, false
	for rank := range n {
		outcome, _ := os.ReadFile(k.outcomeFile(rank))
		trouble := troubleOf(rank, string(outcome), failure)
		output := tidy(t.Name(), outputs[rank].String())
		switch {
		case trouble != "":
			t.Errorf("rank %d of %d %s%s", rank, n, trouble, output)
		case output != "":
			t.Logf("rank %d of %d %s%s", rank, n, outcome, output)
		}
		bad, skip = bad || trouble != "", skip || string(outcome) == skipped
	}
	if bad {
		t.FailNow()
	}
	if skip {
		t.SkipNow()
	}
}

func (k *task) job(t *testing.T, n int, s settings) (launch.Config, error) {
	self, err := os.Executable()
	if err != nil {
		return launch.Config{}, err
	}
	encoded, err := json.Marshal(k)
	env := []string{
		taskVariable + "=" + string(encoded),
		// The race detector would otherwise hold every rank for a second at exit.
		"GORACE=atexit_sleep_ms=0 " + os.Getenv("GORACE"),
	}
	hosts := make([]string, len(s.hosts))
	for rank, host := range s.hosts {
		hosts[rank] = strconv.Itoa(host)
	}
	env = append(env, environ.PretendedHosts+"="+strings.Join(hosts, ","), "DDP_TOKEN="+rand.Text())
	if s.backend != "" {
		env = append(env, "DDP_BACKEND="+string(s.backend))
	}
	return launch.Config{Command: append([]string{self}, arguments(t)...), Dir: startDir, Env: env, Nproc: n, Grace: grace}, err
}

// arguments selects t alone, and passes on the flags that bear on how it runs.
func arguments(t *testing.T) []string {
	levels := strings.Split(t.Name(), "/")
	for i, level := range levels {
		levels[i] = "^" + regexp.QuoteMeta(level) + "$"
	}
	args := []string{"-test.run=" + strings.Join(levels, "/"), "-test.v"}
	if deadline, ok := t.Deadline(); ok {
		// Ranks that hang time out first, so that their stacks are shown.
		args = append(args, fmt.Sprint("-test.timeout=", max(time.Until(deadline)*9/10, time.Millisecond)))
	}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") || slices.Contains([]string{"test.short", "test.gocoverdir", "test.fullpath"}, f.Name) {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	return args
}

// troubleOf says what went wrong with a rank, if anything.
func troubleOf(rank int, outcome string, failure *launch.Failure) string {
	var exit launch.Exit
	first := ""
	if failure != nil {
		exit = failure.All[slices.IndexFunc(failure.All, func(e launch.Exit) bool { return e.Rank == rank })]
		if failure.Rank == rank && len(failure.All) > 1 {
			first = " (the first cause)"
		}
	}
	switch {
	case outcome == failed:
		return "failed" + first
	case exit.Told:
		return "was ended because another rank had failed"
	case exit.Code != 0:
		return exit.How + first
	case outcome == "":
		return "did not get through the body; did it call os.Exit, or does the test not reach this Run the same way every time?"
	}
	return ""
}

// bookkeeping matches what the testing package says of a rank's run, as opposed to what the test says.
var bookkeeping = regexp.MustCompile(`(?m)^( *--- (PASS|SKIP|FAIL): .*|=== (RUN|PAUSE|CONT|NAME) .*|PASS|FAIL|coverage: .*)\n`)

// tidy drops the bookkeeping, but for the names of the body's own subtests that failed.
func tidy(test, output string) string {
	subtestFailed := regexp.MustCompile(`(?m)^ *--- FAIL: ` + regexp.QuoteMeta(test) + `/(\S+) .*$`)
	output = subtestFailed.ReplaceAllString(output, "    subtest $1 failed")
	output = strings.TrimRight(bookkeeping.ReplaceAllString(output, ""), "\n")
	if output == "" {
		return ""
	}
	return ":\n" + output
}
