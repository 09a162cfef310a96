package allreduce_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
)

// cluster is hosts that are network namespaces, on a switch that is one more.
// Host h has the address 10.77.0.(h+1) on the device eth0.
type cluster struct {
	t      *testing.T
	prefix string
}

var clusters atomic.Int32

func newCluster(t *testing.T, hosts int) *cluster {
	need(t, "ip")
	c := &cluster{t: t, prefix: fmt.Sprintf("lockstep-%d-%d-", os.Getpid(), clusters.Add(1))}
	hub := c.prefix + "switch"
	c.addNamespace(hub)
	c.ip("-n %s link add hub up type bridge", hub)
	for h := range hosts {
		c.addNamespace(c.host(h))
		c.ip("-n %s link add port%d up master hub type veth peer name eth0 netns %s", hub, h, c.host(h))
		c.ip("-n %s address add 10.77.0.%d/24 dev eth0", c.host(h), h+1)
		c.ip("-n %s link set eth0 up", c.host(h))
		c.ip("-n %s link set lo up", c.host(h))
	}
	return c
}

func (c *cluster) addNamespace(name string) {
	if said, err := exec.Command("ip", "netns", "add", name).CombinedOutput(); err != nil {
		c.t.Skipf("this user cannot make a network namespace: %s", said)
	}
	c.t.Cleanup(func() { c.ip("netns delete %s", name) })
}

func (c *cluster) ip(format string, args ...any) {
	c.t.Helper()
	line := fmt.Sprintf(format, args...)
	said, err := exec.Command("ip", strings.Fields(line)...).CombinedOutput()
	if strings.Contains(string(said), "Unknown device type") || strings.Contains(string(said), "kind is unknown") {
		c.t.Skipf("this kernel lacks a module: ip %s: %s", line, said)
	}
	if err != nil {
		c.t.Fatalf("ip %s: %v: %s", line, err, said)
	}
}

func (c *cluster) host(h int) string { return fmt.Sprint(c.prefix, h) }

func (c *cluster) on(h int) []string { return []string{"ip", "netns", "exec", c.host(h)} }

func (c *cluster) job(world int, env ...string) *job {
	return &job{t: c.t, world: world, addr: "10.77.0.1", port: 29500, env: env}
}

// start runs perHost ranks on each host in turn.
func (c *cluster) start(j *job, perHost int, role string) (ranks []*process) {
	for rank := range j.world {
		ranks = append(ranks, j.startIn(c.on(rank/perHost), rank, role))
	}
	return ranks
}

func TestFourHostsOfTwoRanks(t *testing.T) {
	c := newCluster(t, 4)
	ranks := c.start(c.job(8), 2, "once")
	for rank, p := range ranks {
		if e := p.await("joined"); e.Transport != "shm+tcp" || e.Local != rank%2 || e.LocalSize != 2 {
			t.Errorf("rank %d joined as %+v", rank, e)
		}
	}
	succeed(ranks...)
}

func TestSharedMemoryIsRefusedAcrossHosts(t *testing.T) {
	c := newCluster(t, 2)
	ranks := c.start(c.job(2, "DDP_BACKEND=shm"), 1, "once")
	verdict{1, allreduce.ErrMismatch, "cannot share memory", time.Now(), time.Second}.reaches(ranks...)
}

func TestLinkIsCut(t *testing.T) {
	t.Parallel()
	c := newCluster(t, 2)
	j := c.job(2, "DDP_TOKEN=secret")
	limit := j.shortenPeerTimeout()
	ranks := c.start(j, 1, "train")
	for _, p := range ranks {
		if e := p.await("joined"); e.Transport != "tcp" || p.log() != "" {
			t.Errorf("joined over %s, and logged %q", e.Transport, p.log())
		}
	}
	c.ip("-n %sswitch link set port1 nomaster", c.prefix)
	cut := time.Now()
	verdict{1, allreduce.ErrPeerTimeout, "network is cut", cut, limit}.reaches(ranks[0])
	verdict{0, allreduce.ErrPeerTimeout, "network is cut", cut, limit}.reaches(ranks[1])
}

// The sender is gone while its last bytes are still crossing a slow link.
func TestDataOutlivesItsSender(t *testing.T) {
	need(t, "tc")
	c := newCluster(t, 2)
	c.ip("netns exec %sswitch tc qdisc add dev port1 root tbf rate 100mbit burst 32kb latency 500ms", c.prefix)
	for _, p := range c.start(c.job(2), 1, "broadcast and exit") {
		if done := p.await("done"); done.Error != "" {
			t.Error(done.Error)
		}
	}
}

func TestInterfaceChoosesTheNetwork(t *testing.T) {
	c := newCluster(t, 2)
	c.ip("-n %s link add fast0 type veth peer name fast0 netns %s", c.host(0), c.host(1))
	for h := range 2 {
		c.ip("-n %s address add 10.78.0.%d/24 dev fast0", c.host(h), h+1)
		c.ip("-n %s link set fast0 up", c.host(h))
	}
	ranks := c.start(c.job(2, "DDP_INTERFACE=fast0"), 1, "usual")
	for _, p := range ranks {
		p.await("joined")
	}
	c.ip("-n %sswitch link set port1 nomaster", c.prefix) // only the other network is left
	cue(ranks...)
	succeed(ranks...)
}

func TestLinkIsCutAmongHostsOfSeveralRanks(t *testing.T) {
	t.Parallel()
	c := newCluster(t, 3)
	j := c.job(6)
	limit := j.shortenPeerTimeout()
	ranks := c.start(j, 2, "train")
	for _, p := range ranks {
		p.await("joined")
	}
	c.ip("-n %sswitch link set port2 nomaster", c.prefix)
	cut := time.Now()
	for rank, p := range ranks {
		done := p.await("done")
		if done.Cause != allreduce.ErrPeerTimeout.Error() || (done.Blamed/2 == 2) == (rank/2 == 2) || done.At.Sub(cut) > limit+slack() {
			t.Errorf("rank %d must blame the other side of the cut within %v: %+v", rank, limit, done)
		}
	}
}

func TestHostsWithNoCommonSecretAreToldTheCure(t *testing.T) {
	c := newCluster(t, 2)
	j, home := c.job(2), t.TempDir()
	first := j.startIn(c.on(0), 0, "once")
	token := filepath.Join(home, "lockstep", "token")
	stranger := j.startIn(c.on(1), 1, "once", "XDG_CONFIG_HOME="+home)
	verdict{1, allreduce.ErrRefused, "scp -p 10.77.0.1:" + token + " " + token, time.Now(), time.Second}.reaches(stranger)
	awaitLog(first, "refused a process at 10.77.0.2")

	secret, err := os.ReadFile(filepath.Join(os.Getenv("XDG_CONFIG_HOME"), "lockstep", "token"))
	must(t, err)
	must(t, os.WriteFile(token, secret, 0o600))
	succeed(first, j.startIn(c.on(1), 1, "once", "XDG_CONFIG_HOME="+home))
}
