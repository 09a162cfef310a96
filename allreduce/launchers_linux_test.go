package allreduce_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// launched runs a launcher of this binary, and checks that ranks 0 and 1 of 2 joined and that it succeeded.
func launched(t *testing.T, role string, env []string, launcher ...string) {
	t.Helper()
	p := startProcess(t, append(launcher, self(t)), role, env)
	cue(p)
	timer := time.AfterFunc(2*patience, func() { _ = p.command.Process.Signal(syscall.SIGTERM) })
	defer timer.Stop()
	var joined []int
	for e := range p.events {
		if e.Name == "joined" && e.World == 2 && e.LocalSize == 2 && e.Local == e.Rank && e.Transport == "shm" {
			joined = append(joined, e.Rank)
		} else if e.Name == "joined" || e.Error != "" {
			t.Logf("%+v", e)
		}
	}
	if err := p.command.Wait(); err != nil {
		t.Fatalf("%s: %v\n%s", launcher, err, p.log())
	}
	slices.Sort(joined)
	expect(t, "the launcher", slices.Compact(joined), 0, 1)
}

func TestMPIRun(t *testing.T) {
	mpirun := need(t, "mpirun")
	if version, _ := exec.Command(mpirun, "--version").Output(); !strings.Contains(string(version), "Open MPI") {
		t.Skip("the flags below are Open MPI's")
	}
	launched(t, "more groups", []string{"OMPI_MCA_oob_tcp_if_include=lo"}, mpirun, "--allow-run-as-root", "--oversubscribe", "-n", "2")
}

func TestTorchrun(t *testing.T) {
	torchrun := need(t, "torchrun")
	if !longTests {
		t.Skip("PyTorch starts slowly; set LOCKSTEP_LONG_TESTS=1")
	}
	t.Run("standalone", func(t *testing.T) {
		launched(t, "more groups", nil, torchrun, "--no-python", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
	})
	t.Run("static, with a restart", func(t *testing.T) {
		launched(t, "fail at first", nil, torchrun, "--no-python", "--nproc-per-node=2", "--max-restarts=1",
			"--master-addr=127.0.0.1", fmt.Sprint("--master-port=", freePort(t)))
	})
}

// The agent whose rank fails counts a restart. The other only sees a new round of the rendezvous, and counts none.
func TestTorchrunAgentRestartsAlone(t *testing.T) {
	torchrun := need(t, "torchrun")
	if !longTests {
		t.Skip("PyTorch starts slowly; set LOCKSTEP_LONG_TESTS=1")
	}
	c, marker := newCluster(t, 1), filepath.Join(t.TempDir(), "failed")
	var agents []*process
	for _, isHost := range []string{"1", "0"} {
		agents = append(agents, startProcess(t, append(c.on(0), torchrun, "--no-python", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3",
			"--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=test", "--rdzv-conf=is_host="+isHost, "--local-addr=127.0.0.1", self(t)),
			"fail alone", []string{"MARKER=" + marker}))
	}
	var counts []int
	for _, agent := range agents {
		done := agent.await("done")
		if done.Error != "" {
			t.Fatalf("%s\n%s", done.Error, agent.log())
		}
		counts = append(counts, done.Restarts)
	}
	slices.Sort(counts)
	expect(t, "the agents' counts of restarts", counts, 0, 1)
}

const slurmConfig = `ClusterName=test
SlurmctldHost=HOST(10.77.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=DIR/munge.socket
StateSaveLocation=DIR
SlurmdSpoolDir=DIR
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node07 NodeHostname=HOST NodeAddr=10.77.0.1 CPUs=2
PartitionName=all Nodes=node07 Default=YES State=UP
`

// TestSlurm starts a one-node cluster, with its own key, inside a network namespace.
func TestSlurm(t *testing.T) {
	for _, program := range []string{"munged", "slurmctld", "slurmd", "srun"} {
		need(t, program)
	}
	c, dir := newCluster(t, 1), t.TempDir()
	host, err := os.Hostname()
	must(t, err)
	host, _, _ = strings.Cut(host, ".")
	for name, text := range map[string]string{
		"slurm.conf":  strings.NewReplacer("HOST", host, "DIR", dir).Replace(slurmConfig),
		"cgroup.conf": "CgroupPlugin=cgroup/v1\n", // version 2 needs systemd, and neither is used
		"munge.key":   strings.Repeat("for this test only", 4),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	env := []string{"SLURM_CONF=" + filepath.Join(dir, "slurm.conf")}
	daemon := func(ready string, args ...string) {
		awaitLog(startProcess(t, append(c.on(0), args...), "", env), ready)
	}
	daemon("Created socket", "munged", "--foreground", "--force", "--socket="+dir+"/munge.socket", "--key-file="+dir+"/munge.key",
		"--pid-file="+dir+"/munge.pid", "--seed-file="+dir+"/munge.seed")
	daemon("Running as primary", "slurmctld", "-D", "-c")
	daemon("slurmd started", "slurmd", "-D", "-N", "node07")
	launched(t, "more groups", env, append(c.on(0), "srun", "--ntasks=2")...)
}
