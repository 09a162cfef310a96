//go:build unix

package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
)

// This binary plays ddprun or a rank, as its first argument says.
func TestMain(m *testing.M) {
	switch append(os.Args, "")[1] {
	case "as-ddprun":
		os.Exit(run(os.Args[2:]))
	case "as-rank":
		if err := rank(os.Args[2]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	default:
		os.Exit(m.Run())
	}
}

func rank(part string) error {
	signals := make(chan os.Signal, 10)
	signal.Notify(signals, syscall.SIGINT)
	group, err := allreduce.Default()
	if err != nil {
		return err
	}
	switch last := group.Rank() == group.WorldSize()-1; {
	case part == "count interrupts":
		fmt.Println("ready")
		<-signals
		time.Sleep(300 * time.Millisecond)
		fmt.Println("interrupts", 1+len(signals))
	case part == "die slowly" && last:
		_ = group.Close()
		time.Sleep(200 * time.Millisecond)
		fmt.Fprintln(os.Stderr, "the disk is full")
		os.Exit(7)
	case part == "quit early" && last:
		return nil
	case part == "panic" && last:
		panic("out of bounds")
	case part == "fail twice" && last && os.Getenv("DDP_RESTART_COUNT") != "2":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	total := []int{group.Rank()}
	if err := allreduce.AllReduce(context.Background(), group, total, allreduce.Sum); err != nil {
		return err
	}
	fmt.Println("sum", total[0])
	return nil
}

var self, _ = os.Executable()

type job struct {
	t       *testing.T
	command *exec.Cmd
	pipe    io.ReadCloser
	stdout  *bufio.Reader
	stderr  bytes.Buffer
}

// start runs ddprun in a process group of its own, as a shell would.
func start(t *testing.T, args ...string) *job {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	j := &job{t: t, command: exec.CommandContext(ctx, self, append([]string{"as-ddprun"}, args...)...)}
	j.command.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	j.command.Stdin, j.command.Stderr, j.command.SysProcAttr = strings.NewReader("input\n"), &j.stderr, &syscall.SysProcAttr{Setpgid: true}
	var err error
	if j.pipe, err = j.command.StdoutPipe(); err == nil {
		err = j.command.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	j.stdout = bufio.NewReader(j.pipe)
	return j
}

func shell(t *testing.T, nproc, script string, flags ...string) *job {
	return start(t, append(flags, "--nproc", nproc, "--", "sh", "-c", script)...)
}

func (j *job) awaitLines(n int) {
	for range n {
		if _, err := j.stdout.ReadString('\n'); err != nil {
			j.t.Fatal(err)
		}
	}
}

func (j *job) signalGroup(signal syscall.Signal) {
	if err := syscall.Kill(-j.command.Process.Pid, signal); err != nil {
		j.t.Fatal(err)
	}
}

// ends checks the exit status, how standard error ends, and the remaining lines of standard output in sorted order.
func (j *job) ends(status int, ending string, lines ...string) {
	j.t.Helper()
	rest, _ := io.ReadAll(j.stdout)
	_ = j.command.Wait()
	got := strings.FieldsFunc(string(rest), func(c rune) bool { return c == '\n' })
	slices.Sort(got)
	if j.command.ProcessState.ExitCode() != status || !strings.HasSuffix(strings.TrimSpace(j.stderr.String()), ending) || !slices.Equal(got, lines) {
		j.t.Errorf("got %v, the lines %.200q and:\n%s\nwant status %d, the lines %.200q and the ending %q", j.command.ProcessState, got, &j.stderr, status, lines, ending)
	}
}

func TestEnvironmentAndOutput(t *testing.T) {
	const report = `echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR ${#DDP_TOKEN} $(cat)"`
	shell(t, "2", report).ends(0, "", "0/2 0/2 127.0.0.1 26 input", "1/2 1/2 127.0.0.1 26 ")
	shell(t, "2", report, "--nnodes=3", "--node-rank=1", "--master-addr=head").ends(0, "", "2/6 0/2 head 0 ", "3/6 1/2 head 0 ")
	shell(t, "2", `printf out; [ $RANK = 0 ] || printf err >&2`, "--label-stdout").ends(0, "[rank 1] err", "[rank 0] out", "[rank 1] out")
	// Lines written in pieces, and longer than a pipe, stay whole.
	shell(t, "2", `for i in 1 2 3; do head -c 50000 /dev/zero | tr '\0' $RANK; done; echo`).ends(0, "", strings.Repeat("0", 150000), strings.Repeat("1", 150000))
	start(t, "-n", "1", "echo", "--nproc", "$HOME; x").ends(0, "", "--nproc $HOME; x")
}

func TestRanksMeet(t *testing.T) {
	start(t, "-n", "3", self, "as-rank", "sum").ends(0, "", "sum 3", "sum 3", "sum 3")
	start(t, "-n", "2", "sh", "-c", `"$0" as-rank sum && "$0" as-rank sum`, self).ends(0, "", "sum 1", "sum 1", "sum 1", "sum 1")
}

func TestTwoLaunchersRestartTogether(t *testing.T) {
	port := 19000 + os.Getpid()%900
	for ; ; port++ {
		if probe, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil && probe.Close() == nil {
			break
		}
	}
	var nodes []*job
	for _, node := range []string{"1", "0"} {
		nodes = append(nodes, start(t, "-n", "2", "--nnodes", "2", "--node-rank", node, "--master-addr", "127.0.0.1", fmt.Sprint("--master-port=", port),
			"--max-restarts", "2", self, "as-rank", "fail twice"))
	}
	for _, node := range nodes {
		node.ends(0, "", "sum 6", "sum 6")
	}
}

func TestFirstCauseIsShownLast(t *testing.T) {
	for part, want := range map[string]struct {
		status int
		ending string
	}{
		"die slowly": {7, "ddprun: rank 1 exited with status 7; it said:\n  the disk is full"},
		"panic":      {2, "ddprun: rank 1 exited with status 2; it said:\n  panic: out of bounds"},
		"fail twice": {137, "ddprun: rank 1 was killed by signal 9 (killed)"},
		"quit early": {1, "after this: rank 1 has exited or was killed, while rank 0 needed it for collective 1, all-reduce (sum) of 1 int64"},
	} {
		t.Run(part, func(t *testing.T) { start(t, "-n", "2", self, "as-rank", part).ends(want.status, want.ending) })
	}
}

func TestNobodyWaitsForARankThatHasExited(t *testing.T) {
	start(t, "-n", "2", "sh", "-c", `[ $RANK = 1 ] || exec "$0" as-rank sum`, self).ends(1, "rank 1 exited without joining the group")
}

func TestRestarts(t *testing.T) {
	j := start(t, "-n", "2", "--max-restarts", "2", self, "as-rank", "fail twice")
	j.ends(0, "restarting the job (2 of 2), because rank 1 was killed by signal 9 (killed)", "sum 1", "sum 1")
	shell(t, "1", `echo $DDP_RESTART_COUNT; exit 5`, "--max-restarts=1").ends(5, "rank 0 exited with status 5", "0", "1")
}

// lingering is a rank that ignores polite signals, and whose child holds a FIFO open for as long as it lives.
func lingering(t *testing.T, prelude string) (j *job, gone func()) {
	fifo := t.TempDir() + "/fifo"
	if err := syscall.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	holder, err := os.OpenFile(fifo, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = holder.Close() })
	j = start(t, "-n", "2", "sh", "-c", `trap '' INT TERM; exec 3>"$0"; sleep 100 & echo ready; `+prelude+`wait`, fifo)
	j.awaitLines(2)
	return j, func() {
		t.Helper()
		_ = holder.SetReadDeadline(time.Now().Add(2 * time.Second))
		if _, err := io.ReadAll(holder); err != nil {
			t.Errorf("a rank or its child lives on: %v", err)
		}
	}
}

func TestFailureEndsEveryProcess(t *testing.T) {
	t.Parallel()
	j, gone := lingering(t, `[ $RANK = 0 ] || exit 3; `)
	j.ends(3, "ddprun: rank 1 exited with status 3")
	gone()
}

func TestKilledLauncherTakesItsRanksAlong(t *testing.T) {
	j, gone := lingering(t, "")
	j.signalGroup(syscall.SIGKILL)
	gone()
	j.ends(-1, "")
}

func TestSecondInterruptKills(t *testing.T) {
	t.Parallel()
	j, gone := lingering(t, "")
	j.signalGroup(syscall.SIGINT)
	time.Sleep(time.Second)
	j.signalGroup(syscall.SIGINT)
	j.ends(137, "was killed by signal 9 (killed)")
	gone()
}

func TestInterruptReachesEachRankOnce(t *testing.T) {
	j := start(t, "-n", "2", self, "as-rank", "count interrupts")
	j.awaitLines(2)
	j.signalGroup(syscall.SIGINT) // as a terminal does
	j.ends(0, "", "interrupts 1", "interrupts 1", "sum 1", "sum 1")
}

func TestSignalledJobIsNotRestarted(t *testing.T) {
	j := shell(t, "2", `echo ready; exec sleep 100`, "--max-restarts=5")
	j.awaitLines(2)
	j.signalGroup(syscall.SIGTERM)
	j.ends(143, "was killed by signal 15 (terminated)")
}

func TestBadUsage(t *testing.T) {
	for words, args := range map[string]string{
		"no command":         "--nproc 2",
		"--nproc is 0":       "--nproc 0 true",
		"at most":            "--nproc 99999999 true",
		"invalid argument":   "--nproc many true",
		"unknown flag":       "--ranks 2 true",
		"--nnodes is 0":      "--nnodes 0 true",
		"--node-rank is 2":   "--nnodes 2 --node-rank 2 --master-addr a true",
		"need --node-rank":   "--nnodes 2 --master-addr a true",
		"need --master-addr": "--nnodes 2 --node-rank 1 true",
		"--master-port is":   "--master-port 70000 true",
		"--max-restarts is":  "--max-restarts -1 true",
	} {
		j := start(t, strings.Fields(args)...)
		if j.ends(2, "for the flags."); !strings.Contains(j.stderr.String(), words) {
			t.Errorf("%s: the message lacks %q", args, words)
		}
	}
	start(t, "-n", "2", "no-such-program").ends(127, `"no-such-program": executable file not found in $PATH`)
	start(t, "-n", "2", os.DevNull).ends(126, "permission denied")
}
