//go:build unix

package allreduce_test

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/environ"
)

const spreadWorld = 11

// whicheverRank runs a test on five pretended hosts, where most ranks are not
// neighbours. The culprit is each rank in turn, or in a short run the first, the
// last and one that is no parent in the tree.
func whicheverRank(t *testing.T, test func(j *job, culprit int)) {
	for culprit := range spreadWorld {
		if longTests || slices.Contains([]int{0, 4, spreadWorld - 1}, culprit) {
			t.Run(fmt.Sprint("rank ", culprit), func(t *testing.T) {
				test(newJob(t, spreadWorld, environ.PretendedHosts+"=a,a,a,b,b,c,d,d,d,e,e"), culprit)
			})
		}
	}
}

// startSpread starts the culprit in its role, and the others in theirs.
func (j *job) startSpread(culprit int, its, theirs string) (_ *process, others []*process) {
	roles := slices.Repeat([]string{theirs}, j.world)
	roles[culprit] = its
	ranks := j.startAll(roles...)
	return ranks[culprit], slices.Delete(slices.Clone(ranks), culprit, culprit+1)
}

func TestRankIsKilledOnSeveralHosts(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		victim, others := j.startSpread(culprit, "train", "train")
		time.Sleep(20 * time.Millisecond)
		verdict{culprit, allreduce.ErrPeerLost, "exited or was killed", victim.signal(syscall.SIGKILL), time.Second}.reaches(others...)
	})
}

func TestRankIsKilledWhileItsNeighboursAreBusy(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		victim, others := j.startSpread(culprit, "usual", "usual")
		waiter := others[(culprit+3)%len(others)]
		cue(waiter)
		verdict{culprit, allreduce.ErrPeerLost, "killed", victim.signal(syscall.SIGKILL), time.Second}.reaches(waiter)
	})
}

func TestRankIsStoppedOnSeveralHosts(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		limit := j.shortenPeerTimeout()
		victim, others := j.startSpread(culprit, "train", "train")
		verdict{culprit, allreduce.ErrPeerTimeout, "no heartbeat", victim.signal(syscall.SIGSTOP), limit}.reaches(others...)
	})
}

func TestRankRunsOutOfWorkOnSeveralHosts(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		leaver, others := j.startSpread(culprit, "close", "usual")
		verdict{culprit, allreduce.ErrPeerLost, "has closed its group", cue(append(others, leaver)...), time.Second}.reaches(others...)
	})
}

func TestRanksDisagreeOnSeveralHosts(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		role := []string{"broadcast", "longer", "max", "int32"}[culprit%4]
		odd, others := j.startSpread(culprit, role, "usual")
		cue(others...)
		time.Sleep(100 * time.Millisecond)
		verdict{culprit, allreduce.ErrMismatch, "mismatch in collective 1", cue(odd), time.Second}.reaches(append(others, odd)...)
	})
}

func TestRankNeverComesToACollective(t *testing.T) {
	whicheverRank(t, func(j *job, culprit int) {
		j.env = append(j.env, "DDP_COLLECTIVE_TIMEOUT=2s")
		_, others := j.startSpread(culprit, "usual", "usual")
		words := fmt.Sprintf("for rank %d to start collective 1, all-reduce", culprit)
		verdict{culprit, allreduce.ErrCollectiveTimeout, words, cue(others...), 5 * time.Second}.reaches(others...)
	})
}

func TestFinishedRanksMayExitOnSeveralHosts(t *testing.T) {
	whicheverRank(t, func(j *job, _ int) {
		for _, p := range j.startAll(slices.Repeat([]string{"broadcast and exit"}, j.world)...) {
			if done := p.await("done"); done.Error != "" {
				j.t.Error(done.Error)
			}
		}
	})
}

func TestEncryptionSettingsDiffer(t *testing.T) {
	j := newJob(t, 2)
	ranks := []*process{j.start(0, "once"), j.start(1, "once", "DDP_ENCRYPT=off")}
	verdict{1, allreduce.ErrMismatch, "DDP_ENCRYPT", time.Now(), time.Second}.reaches(ranks...)
}
