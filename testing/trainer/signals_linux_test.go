package trainer_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for", what)
		}
	}
}

func lastSave(folder string) time.Time {
	info, err := os.Stat(filepath.Join(folder, "checkpoint.safetensors"))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// ranksOf returns the ranks that a launcher has started.
func ranksOf(launcher *process) (ranks []int) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		var id, parent int
		var state string
		stat, _ := os.ReadFile(path)
		if _, err := fmt.Sscanf(string(stat), "%d (ddptrain) %s %d", &id, &state, &parent); err != nil || parent != launcher.Process.Pid {
			continue
		}
		if environment, _ := os.ReadFile(fmt.Sprint("/proc/", id, "/environ")); strings.Contains(string(environment), "\x00RANK=") {
			ranks = append(ranks, id)
		}
	}
	return ranks
}

func TestAnInterruptStopsAllRanksAtOneStep(t *testing.T) {
	flags := []string{"--nproc", "2", "--epochs", "50000", "--batch", "8"}
	for name, target := range map[string]func(*process) int{
		"the launcher": func(p *process) int { return p.Process.Pid },
		"one rank":     func(p *process) int { return ranksOf(p)[1] },
	} {
		folder := t.TempDir()
		saving := with(flags, "--checkpoint", folder)
		job := command(t, ddptrain, with(small, saving...)...).start()
		await(t, "the first save", func() bool { return !lastSave(folder).IsZero() })
		if err := syscall.Kill(target(job), syscall.SIGINT); err != nil {
			t.Fatal(err)
		}
		job.refuses(130, "interrupted at step")
		_, rest, _ := strings.Cut(job.stderr.String(), "interrupted at step ")
		step, _ := strconv.Atoi(strings.Fields(rest)[0])
		if saved := train(t, with(saving, "--steps", "1")...); saved.Steps != step {
			t.Errorf("%s: interrupted at step %d, but saved at %d", name, step, saved.Steps)
		}
		later := strconv.Itoa(step + 5)
		if got, want := train(t, with(saving, "--steps", later)...), train(t, with(flags, "--steps", later)...); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

// With a save after every step, many kills land in one.
func TestTwentyKillsChangeNothing(t *testing.T) {
	long(t)
	const kills = 20
	folder, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	flags := with(small, "--epochs", "50000", "--checkpoint", folder, "--checkpoint-every", "1")
	job := command(t, ddprun, with([]string{"--nproc", "2", "--max-restarts", strconv.Itoa(kills), "--", ddptrain}, flags...)...).start()
	var killed int
	running := func() {
		await(t, "a restart", func() bool {
			ranks := ranksOf(job)
			return len(ranks) == 2 && !slices.Contains(ranks, killed)
		})
		before := lastSave(folder)
		await(t, "a save", func() bool { return lastSave(folder).After(before) })
	}
	for range kills {
		running()
		time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond)
		killed = ranksOf(job)[random.IntN(2)]
		if err := syscall.Kill(killed, syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
	}
	running()
	if err := job.Process.Signal(syscall.SIGINT); err != nil {
		t.Fatal(err)
	}
	job.expect(130)
	got := command(t, ddptrain, with(flags, "--nproc", "2", "--steps", "1")...).result()
	if want := train(t, "--nproc", "2", "--epochs", "50000", "--steps", strconv.Itoa(got.Steps)); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	mustContain(t, job.stderr.String(), fmt.Sprintf("(%d of %d)", kills, kills))
}
