//go:build unix

package allreduce_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// patience bounds a wait for what must happen, however loaded the machine is.
const patience = time.Minute

var longTests = os.Getenv("LOCKSTEP_LONG_TESTS") == "1"

// job starts ranks by hand, with no launcher to help them.
type job struct {
	t     *testing.T
	world int
	addr  string
	port  int
	env   []string
}

func newJob(t *testing.T, world int, env ...string) *job {
	return &job{t: t, world: world, addr: "127.0.0.1", port: freePort(t), env: env}
}

var nextPort = 10000 + os.Getpid()%90*100

// freePort stays below the ports that the kernel hands out, so that no other test's socket takes it meanwhile.
func freePort(t *testing.T) int {
	for range 1000 {
		nextPort++
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", nextPort)); err == nil {
			must(t, listener.Close())
			return nextPort
		}
	}
	t.Fatal("no port is free")
	return 0
}

type process struct {
	t       *testing.T
	command *exec.Cmd
	stdin   io.Closer
	events  chan event
	logPath string
}

func self(t *testing.T) string {
	path, err := os.Executable()
	must(t, err)
	return path
}

func (j *job) start(rank int, role string, env ...string) *process {
	return j.startIn(nil, rank, role, env...)
}

// startIn runs a rank under the command prefix.
func (j *job) startIn(prefix []string, rank int, role string, env ...string) *process {
	own := []string{fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", j.world), "MASTER_ADDR=" + j.addr, fmt.Sprint("MASTER_PORT=", j.port)}
	return startProcess(j.t, append(prefix, self(j.t)), role, append(append(own, j.env...), env...))
}

// startAll returns once the ranks, one for each role, have joined.
func (j *job) startAll(roles ...string) []*process {
	var ranks []*process
	for rank, role := range roles {
		ranks = append(ranks, j.start(rank, role))
	}
	for _, p := range ranks {
		p.await("joined")
	}
	return ranks
}

func startProcess(t *testing.T, args []string, role string, env []string) *process {
	p := &process{t: t, command: exec.Command(args[0], args[1:]...), events: make(chan event, 100), logPath: filepath.Join(t.TempDir(), "log")}
	p.command.Env = append(append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), env...)
	log, err := os.Create(p.logPath)
	must(t, err)
	defer log.Close()
	p.command.Stderr = log
	p.stdin, err = p.command.StdinPipe()
	must(t, err)
	stdout, err := p.command.StdoutPipe()
	must(t, err)
	must(t, p.command.Start())
	go func() {
		defer close(p.events)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			var e event
			if json.Unmarshal(lines.Bytes(), &e) == nil {
				p.events <- e
			}
		}
	}()
	t.Cleanup(func() {
		_ = p.command.Process.Kill()
		_ = p.command.Wait()
	})
	return p
}

func (p *process) log() string {
	text, _ := os.ReadFile(p.logPath)
	return string(text)
}

func (p *process) await(name string) event {
	p.t.Helper()
	for last := (event{}); ; {
		select {
		case e, ok := <-p.events:
			if !ok {
				p.t.Fatalf("a process exited before it had %s, after %+v\n%s", name, last, p.log())
			}
			if last = e; e.Name == name {
				return e
			}
		case <-time.After(patience):
			p.t.Fatalf("a process hangs before it has %s\n%s", name, p.log())
		}
	}
}

// cue closes the ranks' standard input, and returns the time.
func cue(ranks ...*process) time.Time {
	for _, p := range ranks {
		_ = p.stdin.Close()
	}
	return time.Now()
}

func (p *process) endsTidily() {
	p.t.Helper()
	if ended := p.await("ended"); ended.Error != "" {
		p.t.Errorf("after Close: %s", ended.Error)
	}
}

func succeed(ranks ...*process) {
	for _, p := range ranks {
		p.t.Helper()
		if done := p.await("done"); done.Error != "" {
			p.t.Errorf("a rank failed: %s\n%s", done.Error, p.log())
		}
		p.endsTidily()
	}
}

// verdict is how ranks must fail.
type verdict struct {
	rank  int
	cause error
	words string
	// The error is due within limit of since.
	since time.Time
	limit time.Duration
}

// slack is added to time limits, which hold on a machine that runs little else.
// It is too short for a lost rank to pass by way of the peer timeout.
func slack() time.Duration {
	if os.Getenv("LOCKSTEP_QUIET_MACHINE") == "1" {
		return 0
	}
	return 7 * time.Second
}

func (v verdict) reaches(ranks ...*process) {
	for _, p := range ranks {
		p.t.Helper()
		done := p.await("done")
		if done.Blamed != v.rank || done.Cause != v.cause.Error() ||
			!strings.Contains(done.Error, v.words) || !strings.Contains(done.Error, fmt.Sprint("rank ", v.rank)) {
			p.t.Errorf("got rank %d, %q: %s\nwant rank %d, %q, with the words %q", done.Blamed, done.Cause, done.Error, v.rank, v.cause, v.words)
		}
		limit := v.limit + slack()
		if took := done.At.Sub(v.since); took > limit {
			p.t.Errorf("the error took %v, and the limit is %v", took, limit)
		}
		p.t.Log(done.At.Sub(v.since).Round(time.Millisecond), done.Error)
		p.endsTidily()
	}
}

func awaitLog(p *process, words string) {
	p.t.Helper()
	for deadline := time.Now().Add(patience); !strings.Contains(p.log(), words); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.t.Fatalf("the log lacks %q:\n%s", words, p.log())
		}
	}
}

// dial connects to a port of a job once it is open.
func dial(t *testing.T, port int) net.Conn {
	t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
			return conn
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func need(t *testing.T, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		t.Skipf("%s is not installed", program)
	}
	return path
}
