package allreduce_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
)

// descriptors returns what each of a process's descriptors refers to.
func (p *process) descriptors() map[string]string {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.command.Process.Pid))
	must(p.t, err)
	targets := map[string]string{}
	for _, path := range paths {
		target, _ := os.Readlink(path)
		targets[target] = path
	}
	return targets
}

// listeningPorts fails the test if the process listens anywhere but on loopback.
func (p *process) listeningPorts() (ports []int) {
	own := p.descriptors()
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", p.command.Process.Pid, table))
		for line := range strings.Lines(string(text)) {
			const listening = "0A"
			if f := strings.Fields(line); f[3] == listening && own["socket:["+f[9]+"]"] != "" {
				host, hex, _ := strings.Cut(f[1], ":")
				if host != "0100007F" {
					p.t.Fatalf("a job of one host listens on %s", f[1])
				}
				port, err := strconv.ParseInt(hex, 16, 32)
				must(p.t, err)
				ports = append(ports, int(port))
			}
		}
	}
	return ports
}

// pester sends a port of the test's own job what no rank would, and checks that it is turned away.
func pester(t *testing.T, port int) {
	noise := make([]byte, 4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, message := range [][]byte{
		[]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), noise, bytes.Repeat([]byte{0xff}, 16), append([]byte("\x16\x03\x01\x01\x00"), noise...),
	} {
		conn := dial(t, port)
		_, _ = conn.Write(message)
		must(t, conn.SetReadDeadline(time.Now().Add(patience)))
		if reply, err := io.ReadAll(conn); os.IsTimeout(err) || len(reply) > 72 {
			t.Errorf("after %q the job sent %d bytes and then %v", message[:8], len(reply), err)
		}
	}
	for range 150 { // more silent connections than the job will hold
		dial(t, port)
	}
}

func TestStrangersDoNotDisturbTheJob(t *testing.T) {
	const token = "correct-horse-battery"
	j := newJob(t, 2, "DDP_TOKEN="+token, "DDP_LOG_LEVEL=debug")
	first := j.start(0, "train")
	intrude := func() {
		verdict{1, allreduce.ErrRefused, "DDP_TOKEN", time.Now(), time.Second}.reaches(j.start(1, "once", "DDP_TOKEN=wrong"))
		verdict{1, allreduce.ErrRefused, "DDP_TOKEN", time.Now(), time.Second}.reaches(j.start(1, "once", "DDP_TOKEN="))
		verdict{1, allreduce.ErrRefused, "WORLD_SIZE 3", time.Now(), time.Second}.reaches(j.start(1, "once", "WORLD_SIZE=3"))
	}
	pester(t, j.port)
	intrude()

	second := j.start(1, "train")
	first.await("joined")
	second.await("joined")
	ports := append(first.listeningPorts(), second.listeningPorts()...)
	if len(ports) != 3 {
		t.Fatalf("the job listens on the ports %v, want the rendezvous and one for each rank", ports)
	}
	for _, port := range ports {
		pester(t, port)
	}
	intrude()
	cue(first, second)
	succeed(first, second)
	if log := first.log() + second.log(); strings.Contains(log, token) || !strings.Contains(log, "dropped a connection") {
		t.Errorf("the log shows the token, or no dropped connection:\n%s", log)
	}
}

func TestJobOfOneHostStaysOnLoopbackAndNamesNoMemory(t *testing.T) {
	j := newJob(t, 2, "LOCAL_WORLD_SIZE=2")
	j.addr = "a-name-that-launchers-give-this-host.invalid"
	ranks := j.startAll("train", "train")
	for _, p := range ranks {
		if len(p.listeningPorts()) == 0 {
			t.Error("found no listening port")
		}
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.command.Process.Pid))
		must(t, err)
		if !bytes.Contains(maps, []byte("/memfd:lockstep (deleted)")) || bytes.Contains(maps, []byte("/dev/shm")) {
			t.Errorf("want shared memory with no name, which not even SIGKILL can leave behind:\n%s", maps)
		}
	}
	cue(ranks...)
	succeed(ranks...)
}

func TestRankDoesNotWriteToAForeignServer(t *testing.T) {
	foreign, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer foreign.Close()
	j := newJob(t, 2, "DDP_JOIN_TIMEOUT=1s")
	j.port = foreign.Addr().(*net.TCPAddr).Port
	j.start(1, "once")
	conn, err := foreign.Accept()
	must(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("SSH-2.0-test\r\n"))
	must(t, err)
	if said, _ := io.ReadAll(conn); len(said) > 0 {
		t.Errorf("the rank sent %q", said)
	}
}
