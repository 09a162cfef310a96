//go:build unix

package allreduce_test

import (
	"fmt"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
)

func overBothTransports(t *testing.T, test func(t *testing.T, j *job)) {
	for _, backend := range []string{"auto", "tcp"} {
		t.Run(backend, func(t *testing.T) { test(t, newJob(t, 3, "DDP_BACKEND="+backend)) })
	}
}

func (p *process) signal(signal syscall.Signal) time.Time {
	must(p.t, p.command.Process.Signal(signal))
	return time.Now()
}

// shortenPeerTimeout returns the time within which a silent rank must be named.
// The long tests keep the default timeout.
func (j *job) shortenPeerTimeout() time.Duration {
	if longTests {
		return 15 * time.Second
	}
	j.env = append(j.env, "DDP_PEER_TIMEOUT=1500ms")
	return 2 * time.Second
}

func TestRankIsKilled(t *testing.T) {
	for _, victim := range []int{0, 2} {
		overBothTransports(t, func(_ *testing.T, j *job) {
			ranks := j.startAll("train", "train", "train")
			time.Sleep(20 * time.Millisecond)
			killed := ranks[victim].signal(syscall.SIGKILL)
			verdict{victim, allreduce.ErrPeerLost, "exited or was killed", killed, time.Second}.reaches(ranks[1], ranks[2-victim])
		})
	}
}

func TestRankIsKilledWhileAnotherIsBusy(t *testing.T) {
	overBothTransports(t, func(_ *testing.T, j *job) {
		ranks := j.startAll("usual", "usual", "usual")
		cue(ranks[0], ranks[2])
		time.Sleep(50 * time.Millisecond)
		verdict{2, allreduce.ErrPeerLost, "killed", ranks[2].signal(syscall.SIGKILL), time.Second}.reaches(ranks[0])
		verdict{2, allreduce.ErrPeerLost, "killed", cue(ranks[1]), time.Second}.reaches(ranks[1])
	})
}

func TestRankIsStopped(t *testing.T) {
	j := newJob(t, 3)
	limit := j.shortenPeerTimeout()
	t.Parallel()
	ranks := j.startAll("train", "train", "train")
	stopped := ranks[1].signal(syscall.SIGSTOP)
	verdict{1, allreduce.ErrPeerTimeout, "no heartbeat", stopped, limit}.reaches(ranks[0], ranks[2])
	verdict{1, allreduce.ErrPeerTimeout, "no heartbeat", ranks[1].signal(syscall.SIGCONT), time.Second}.reaches(ranks[1])
}

func TestSlowRankIsNotDead(t *testing.T) {
	j := newJob(t, 2, "DDP_PEER_TIMEOUT=1500ms")
	t.Parallel()
	ranks := j.startAll("usual", "usual")
	cue(ranks[0])
	time.Sleep(2500 * time.Millisecond)
	cue(ranks[1])
	succeed(ranks...)
}

func TestSuspendedJobResumes(t *testing.T) {
	j := newJob(t, 2, "DDP_PEER_TIMEOUT=1500ms")
	t.Parallel()
	ranks := j.startAll("train", "train")
	for _, p := range ranks {
		p.signal(syscall.SIGSTOP)
	}
	time.Sleep(2 * time.Second)
	for _, p := range ranks {
		p.signal(syscall.SIGCONT)
	}
	time.Sleep(200 * time.Millisecond)
	cue(ranks...)
	succeed(ranks...)
}

func TestRankNeverArrives(t *testing.T) {
	timeout := 1500 * time.Millisecond
	if longTests {
		timeout = 11 * time.Second
	}
	j := newJob(t, 3)
	t.Parallel()
	// Rank 1 is the more patient, and still learns who is missing.
	patient := j.start(1, "once")
	ranks := []*process{patient, j.start(0, "once", fmt.Sprint("DDP_JOIN_TIMEOUT=", timeout))}
	verdict{2, allreduce.ErrJoinTimeout, "did not join within", time.Now(), timeout + time.Second}.reaches(ranks...)
	if longTests {
		awaitLog(patient, "rank 1 is waiting for rank 2 of 3")
	}
}

func TestTwoProcessesClaimOneRank(t *testing.T) {
	for twin := range 2 {
		t.Run(fmt.Sprint("rank ", twin), func(t *testing.T) {
			j := newJob(t, 3, "DDP_LOG_LEVEL=debug")
			ranks := []*process{j.start(0, "once"), j.start(1, "once")}
			awaitLog(ranks[0], "rank 0 has arrived")
			awaitLog(ranks[0], "rank 1 has arrived")
			ranks = append(ranks, j.start(twin, "once"))
			verdict{twin, allreduce.ErrDuplicateRank, "two processes claim", time.Now(), time.Second}.reaches(ranks...)
		})
		t.Run(fmt.Sprint("rank ", twin, " of a running job"), func(t *testing.T) {
			j := newJob(t, 2)
			ranks := j.startAll("train", "train")
			verdict{twin, allreduce.ErrDuplicateRank, "two processes claim", time.Now(), time.Second}.reaches(j.start(twin, "once"))
			cue(ranks...)
			succeed(ranks...)
		})
	}
}

func TestRankIsKilledWhileJoining(t *testing.T) {
	j := newJob(t, 3, "DDP_LOG_LEVEL=debug")
	first, second := j.start(0, "once"), j.start(1, "once")
	awaitLog(first, "rank 0 has arrived")
	awaitLog(first, "rank 1 has arrived")
	verdict{1, allreduce.ErrPeerLost, "while the ranks were joining", second.signal(syscall.SIGKILL), time.Second}.reaches(first)
}

func TestPortIsTaken(t *testing.T) {
	squatter, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = squatter.Close() })
	j := newJob(t, 2, "DDP_JOIN_TIMEOUT=1s")
	t.Parallel()
	j.port = squatter.Addr().(*net.TCPAddr).Port
	first, second, started := j.start(0, "once"), j.start(1, "once"), time.Now()
	verdict{0, allreduce.ErrListen, "MASTER_PORT", started, time.Second}.reaches(first)
	verdict{0, allreduce.ErrJoinTimeout, "did not answer", started, 2 * time.Second}.reaches(second)
}

func TestRanksDisagree(t *testing.T) {
	for role, words := range map[string]string{
		"broadcast": "rank 0 called broadcast of 100000 float32 from root 0, but rank 1 called all-reduce (sum)",
		"longer":    "all-reduce (sum) of 100001 float32, but rank 1 called all-reduce (sum) of 100000 float32",
		"max":       "all-reduce (max)",
		"int32":     "of 100000 int32",
	} {
		t.Run(role, func(t *testing.T) {
			overBothTransports(t, func(_ *testing.T, j *job) {
				ranks := j.startAll(role, "usual", "usual")
				cue(ranks[1:]...)
				time.Sleep(30 * time.Millisecond)
				verdict{0, allreduce.ErrMismatch, words, cue(ranks[0]), time.Second}.reaches(ranks...)
			})
		})
	}
}

func TestBackendsDiffer(t *testing.T) {
	j := newJob(t, 2)
	ranks := []*process{j.start(0, "once"), j.start(1, "once", "DDP_BACKEND=tcp")}
	verdict{1, allreduce.ErrMismatch, `"tcp"`, time.Now(), time.Second}.reaches(ranks...)
}

func TestUnknownInterface(t *testing.T) {
	j := newJob(t, 2, "DDP_INTERFACE=no-such-device")
	verdict{0, allreduce.ErrListen, "no-such-device", time.Now(), time.Second}.reaches(j.start(0, "once"))
}

func TestRankRunsOutOfWork(t *testing.T) {
	for role, words := range map[string]string{"close": "has closed its group", "exit": "has exited"} {
		t.Run(role, func(t *testing.T) {
			overBothTransports(t, func(_ *testing.T, j *job) {
				ranks := j.startAll("usual", role, "usual")
				verdict{1, allreduce.ErrPeerLost, words, cue(ranks...), time.Second}.reaches(ranks[0], ranks[2])
			})
		})
	}
}

func TestFinishedRankMayExitWithoutClosing(t *testing.T) {
	for range 3 {
		overBothTransports(t, func(t *testing.T, j *job) {
			const role = "broadcast and exit"
			for _, p := range j.startAll(role, role, role) {
				if done := p.await("done"); done.Error != "" {
					t.Error(done.Error)
				}
			}
		})
	}
}

func TestSeveralGroupsInOneProcess(t *testing.T) {
	succeed(newJob(t, 3).startAll("more groups", "more groups", "more groups")...)
}
