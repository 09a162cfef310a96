//go:build gpu

package toolkit

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

var (
	kernels = flag.String("kernels", "", "the folder in which the stand-in kept the kernels' sources")
	arch    = flag.Int("arch", 90, "the compute capability to compile for")
)

func need(t *testing.T, open func() (native.Library, error)) {
	t.Helper()
	library, err := open()
	if err != nil && os.Getenv("LOCKSTEP_TEST_GPU") == "" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Log(library)
}

func TestNVRTCCompilesEveryKernel(t *testing.T) {
	if *kernels == "" {
		t.Skip("needs -kernels; see testing/gpu/run")
	}
	need(t, native.NVRTC)
	paths, _ := filepath.Glob(filepath.Join(*kernels, "*.cu"))
	if len(paths) == 0 {
		t.Fatalf("%s holds no kernels", *kernels)
	}
	var compiling errgroup.Group
	compiling.SetLimit(runtime.NumCPU())
	for _, path := range paths {
		compiling.Go(func() error {
			source, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			if cubin, err := native.Compile(string(source), *arch); err != nil || !bytes.HasPrefix(cubin, []byte("\x7fELF")) {
				return fmt.Errorf("%s gave no machine code: %w", path, err)
			}
			return nil
		})
	}
	if err := compiling.Wait(); err != nil {
		t.Fatal(err)
	}
}

func TestNVRTCExplainsAnError(t *testing.T) {
	need(t, native.NVRTC)
	if _, err := native.Compile("__global__ void f() { nonsense; }", 90); err == nil || !strings.Contains(err.Error(), `"nonsense" is undefined`) {
		t.Error(err)
	}
}

func TestCuBLASLoads(t *testing.T) { need(t, native.CuBLAS) }

func withoutDriver(t *testing.T) {
	if _, err := native.Driver(); err == nil {
		t.Skip("this machine has a driver")
	}
}

func TestNCCLFailsCleanlyWithoutADriver(t *testing.T) {
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	need(t, native.NCCL)
	id, err := native.NewUniqueID()
	if err != nil || id == (native.UniqueID{}) {
		t.Fatal(id, err)
	}
	withoutDriver(t)
	communicator, err := native.Join(id, 0, 1)
	if err == nil {
		defer func() { _ = communicator.Abort() }()
		for err = communicator.State(); errors.Is(err, native.ErrInProgress); err = communicator.State() {
			time.Sleep(time.Millisecond)
		}
	}
	if err == nil || !strings.Contains(err.Error(), "NCCL: unhandled cuda error") {
		t.Error(err)
	}
	t.Log(err)
}

func TestOpenWithoutADriverSaysWhatToDo(t *testing.T) {
	withoutDriver(t)
	if _, err := cuda.Open(0, 1, device.FullPrecision); err == nil || !strings.Contains(err.Error(), "or train on the CPU") {
		t.Error(err)
	}
}

// testing/gpu/run builds this against CUDA 13, and runs it on the stand-in, whose driver is older.
func TestEventsAreTimedOnAnyDriver(t *testing.T) {
	if _, err := native.Driver(); err != nil {
		t.Skip(err)
	}
	d, err := cuda.Open(0, 1, device.FullPrecision)
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	d.Enter()
	defer d.Leave()
	event, err := d.NewEvent()
	if err != nil {
		t.Fatal(err)
	}
	d.Compute().Record(event)
	if err := d.Compute().Synchronize(); err != nil || event.Time().IsZero() {
		t.Error(err, d.Compute().Err())
	}
}
