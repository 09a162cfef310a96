//go:build gpu

package gpu

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

func TestMain(m *testing.M) {
	os.Setenv("NCCL_SOCKET_IFNAME", "lo")
	// NCCL lets two ranks share a GPU if it takes them for separate hosts.
	if os.Getenv("LOCKSTEP_TEST_SHARE_GPU") != "" {
		os.Setenv("NCCL_HOSTID", "host-of-rank-"+os.Getenv("RANK"))
	}
	os.Exit(m.Run())
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Fatalf("got the error %v, want one with %q", err, phrase)
		}
	}
}

// needGPU skips on a machine with neither a GPU nor the stand-in, unless a
// script has promised one.
func needGPU(t testing.TB) {
	t.Helper()
	if _, err := native.Driver(); err != nil && os.Getenv("LOCKSTEP_TEST_GPU") == "" {
		t.Skip(err)
	}
	keepContext()
}

// keepContext saves a real GPU from making its context anew for each of
// hundreds of machines. On the stand-in it would count as a leak.
var keepContext = sync.OnceFunc(func() {
	if !onStandIn() {
		_, _ = native.OpenGPU(0, 1) // the test's own Open reports a failure
	}
})

// open returns a rank's GPU, entered until the test ends. A subtest runs on
// another goroutine, and must enter it again.
func open(t testing.TB, rank, world int) device.Device {
	t.Helper()
	return openAt(t, rank, world, device.FullPrecision)
}

func openAt(t testing.TB, rank, world int, precision device.Precision) device.Device {
	t.Helper()
	needGPU(t)
	d, err := cuda.Open(rank, world, precision)
	must(t, err)
	d.Enter()
	t.Cleanup(func() {
		d.Leave()
		must(t, d.Close())
	})
	return d
}

// The stand-in's counters, as in standin/standin.h.
const (
	bytesUp = iota
	bytesDown
	liveObjects
	compilations
	communicators
	aborts
	launches
	waits
	bytesUpBeside
	largestCollective
)

// hook returns the address of one of the stand-in's own functions, or 0 on a real GPU.
func hook(library, name string) uintptr {
	handle, err := purego.Dlopen(library, purego.RTLD_NOW)
	if err != nil {
		return 0
	}
	address, _ := purego.Dlsym(handle, name)
	return address
}

func onStandIn() bool { return hook("libcuda.so.1", "standin_count") != 0 }

func needStandIn(t testing.TB) {
	t.Helper()
	needGPU(t)
	if !onStandIn() {
		t.Skip("needs the stand-in; see testing/gpu/run")
	}
}

func count(counter uintptr) int {
	n, _, _ := purego.SyscallN(hook("libcuda.so.1", "standin_count"), counter)
	return int(n)
}

// rerun runs one test of this binary in a new process.
func rerun(t *testing.T, name string, environment ...string) (string, error) {
	parts := strings.Split(name, "/")
	for i, part := range parts {
		parts[i] = "^" + regexp.QuoteMeta(part) + "$"
	}
	command := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout=3m", "-test.run="+strings.Join(parts, "/"))
	command.Env = append(os.Environ(), environment...)
	output, err := command.CombinedOutput()
	return string(output), err
}

const childVariable = "LOCKSTEP_TEST_CHILD"

// alone runs body in a new process, for what a process can do only once.
func alone(t *testing.T, body func(), environment ...string) {
	t.Helper()
	if os.Getenv(childVariable) == t.Name() {
		body()
		return
	}
	output, err := rerun(t, t.Name(), append(environment, childVariable+"="+t.Name())...)
	if err == nil && strings.Contains(output, "--- SKIP: "+t.Name()) {
		t.Skip(output)
	}
	if err != nil || !strings.Contains(output, "--- PASS: "+t.Name()) {
		t.Fatalf("%v\n%s", err, output)
	}
}

// unsupervised runs body on two ranks with no launcher, which would stop rank
// 0 when rank 1 dies. Only rank 0 has to pass.
func unsupervised(t *testing.T, body func(*allreduce.Group), environment ...string) {
	t.Helper()
	needGPU(t)
	if os.Getenv(childVariable) == t.Name() {
		group, err := allreduce.Default()
		must(t, err)
		t.Cleanup(func() { must(t, group.Close()) })
		body(group)
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, listener.Close())
	var outputs [2]string
	var errs [2]error
	var ranks sync.WaitGroup
	for rank := range outputs {
		ranks.Go(func() {
			outputs[rank], errs[rank] = rerun(t, t.Name(), append([]string{
				childVariable + "=" + t.Name(), fmt.Sprint("RANK=", rank), "WORLD_SIZE=2",
				"MASTER_ADDR=127.0.0.1", fmt.Sprint("MASTER_PORT=", listener.Addr().(*net.TCPAddr).Port),
			}, environment...)...)
		})
	}
	ranks.Wait()
	if errs[0] != nil || !strings.Contains(outputs[0], "--- PASS: "+t.Name()) {
		t.Fatalf("rank 0: %v\n%s\nrank 1: %v\n%s", errs[0], outputs[0], errs[1], outputs[1])
	}
}
