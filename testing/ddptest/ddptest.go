// Package ddptest runs a test's body in several real processes under plain go test.
//
//	func TestSum(t *testing.T) {
//		ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
//			data := []float32{1}
//			if err := allreduce.AllReduce(t.Context(), group, data, allreduce.Sum); err != nil || data[0] != 3 {
//				t.Fatal(data, err)
//			}
//		})
//	}
//
// Each rank is the test binary, started again for the one test. It runs the
// test from its beginning, passes over other calls of Run, and stops after its
// own. So the code before a Run must reach it the same way every time, and
// variables that the body sets are not seen outside it. Pass results through
// files in [TempDir], and check them under [InRank]'s guard if another Run follows.
package ddptest

import (
	"slices"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
)

// Option is a setting of [Run].
type Option struct{ apply func(*settings) }

type settings struct {
	backend allreduce.Backend
	hosts   []int // of each rank
}

// WithBackend chooses the group's backend. [allreduce.MPI] starts the ranks with
// mpirun, and skips the test if that is missing or the build lacks -tags mpi.
func WithBackend(backend allreduce.Backend) Option {
	return Option{func(s *settings) { s.backend = backend }}
}

// WithHosts pretends that the ranks are on several hosts, each of which has the
// next so many. They must add up to n. Ranks of different hosts then use
// encrypted TCP on loopback, and the algorithms of a cluster.
func WithHosts(ranksPerHost ...int) Option {
	return Option{func(s *settings) {
		s.hosts = []int{}
		for host, ranks := range ranksPerHost {
			s.hosts = append(s.hosts, slices.Repeat([]int{host}, max(ranks, 0))...)
		}
	}}
}

// Run calls body in each of n new processes, with the group of them all, which
// [allreduce.Default] also returns there. It returns when they have ended.
//
// If a rank fails, Run shows each rank's output under its number and stops the
// test, as t.FailNow does. Otherwise, if a rank skips, Run skips the test.
func Run(t *testing.T, n int, body func(t *testing.T, group *allreduce.Group), opts ...Option) {
	t.Helper()
	state := stateOf(t)
	call := state.nextCall()
	if task := assignment(); task != nil {
		if task.Test == t.Name() && task.Call == call {
			task.perform(t, body)
		}
		return
	}
	if n < 1 || body == nil {
		t.Fatalf("ddptest.Run needs a body and at least one rank; n is %d", n)
	}
	var s settings
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&s)
		}
	}
	if s.hosts != nil && len(s.hosts) != n {
		t.Fatalf("ddptest.WithHosts places %d ranks, but n is %d", len(s.hosts), n)
	}
	supervise(t, n, call, s)
}

// InRank reports whether this process is one of the ranks that [Run] started.
func InRank() bool { return assignment() != nil }

// TempDir returns a directory that the test and all its ranks share, where
// t.TempDir would give each process its own. It is the same for every call
// with one t, and is removed when t ends.
func TempDir(t *testing.T) string {
	t.Helper()
	if task := assignment(); task != nil && task.Dirs[t.Name()] != "" {
		return task.Dirs[t.Name()]
	}
	state := stateOf(t)
	tests.Lock()
	dir := state.dir
	tests.Unlock()
	if dir != "" {
		return dir
	}
	dir = t.TempDir()
	tests.Lock()
	defer tests.Unlock()
	state.dir = dir
	return dir
}

// testState is what is known of a running test.
type testState struct {
	calls int
	dir   string
}

var tests = struct {
	sync.Mutex
	running map[*testing.T]*testState
}{running: map[*testing.T]*testState{}}

func stateOf(t *testing.T) *testState {
	tests.Lock()
	defer tests.Unlock()
	if tests.running[t] == nil {
		tests.running[t] = new(testState)
		t.Cleanup(func() {
			tests.Lock()
			defer tests.Unlock()
			delete(tests.running, t)
		})
	}
	return tests.running[t]
}

func (s *testState) nextCall() int {
	tests.Lock()
	defer tests.Unlock()
	s.calls++
	return s.calls
}

// sharedDirs returns the running tests' directories by name.
func sharedDirs() map[string]string {
	tests.Lock()
	defer tests.Unlock()
	dirs := map[string]string{}
	for t, state := range tests.running {
		if state.dir != "" {
			dirs[t.Name()] = state.dir
		}
	}
	return dirs
}
