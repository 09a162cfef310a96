//go:build gpu

package gpu

import (
	"debug/elf"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
)

func TestNoNVIDIALibraryIsLinked(t *testing.T) {
	self, err := elf.Open("/proc/self/exe")
	must(t, err)
	defer self.Close()
	libraries, err := self.ImportedLibraries()
	must(t, err)
	if slices.ContainsFunc(libraries, func(name string) bool { return strings.HasPrefix(name, "libcu") || strings.HasPrefix(name, "libn") }) {
		t.Errorf("the program would not start without %v", libraries)
	}
}

func TestTooFewGPUs(t *testing.T) {
	needStandIn(t)
	_, err := cuda.Open(0, 5, device.FullPrecision)
	wantError(t, err, "5 ranks", "has 4", "start at most")
	_, err = cuda.Open(2, 2, device.FullPrecision)
	wantError(t, err, "LOCAL_RANK")
}

func TestEachRankMaySeeOnlyItsOwnGPU(t *testing.T) {
	needStandIn(t)
	alone(t, func() { open(t, 3, 4) }, "STANDIN_GPUS=1", "CUDA_VISIBLE_DEVICES=3")
}

func TestProbe(t *testing.T) {
	needGPU(t)
	report := strings.Join(cuda.Probe(), "\n")
	t.Log("\n" + report)
	for _, want := range []string{"NVIDIA driver for CUDA 1", "GPU 0: ", "NVRTC 1", "cuBLAS 1", "NCCL 2."} {
		if !strings.Contains(report, want) {
			t.Errorf("no line has %q", want)
		}
	}
}

// standInWith returns a folder with only some of the stand-in's libraries.
func standInWith(t *testing.T, folder string, names ...string) string {
	must(t, os.MkdirAll(folder, 0o700))
	for _, name := range names {
		if os.Getenv(childVariable) == "" {
			must(t, os.Symlink(filepath.Join(os.Getenv("LD_LIBRARY_PATH"), name), filepath.Join(folder, name)))
		}
	}
	return folder
}

func TestWhatIsMissingIsNamed(t *testing.T) {
	if os.Getenv(childVariable) == "" {
		needStandIn(t)
	}
	const driver, nvrtc, cublas = "libcuda.so.1", "libnvrtc.so.13", "libcublas.so.13"
	for _, c := range []struct {
		name, setting string
		present, want []string
	}{
		{"driver", "", nil, []string{"NVIDIA driver not found", driver, "LD_LIBRARY_PATH", "install"}},
		{"GPU", "STANDIN_GPUS=0", []string{driver}, []string{"sees no GPU", "CUDA_VISIBLE_DEVICES"}},
		{"NVRTC", "", []string{driver, cublas}, []string{"NVRTC not found", nvrtc, "nvidia-cuda-nvrtc"}},
		{"cuBLAS", "", []string{driver, nvrtc}, []string{"cuBLAS not found", cublas, "nvidia-cublas"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			alone(t, func() {
				d, err := cuda.Open(0, 1, device.FullPrecision)
				if err == nil {
					must(t, d.Close())
					t.Skip("this machine has a real", c.name)
				}
				wantError(t, err, c.want...)
				if report := strings.Join(cuda.Probe(), "\n"); !strings.Contains(report, c.want[0]) {
					t.Error(report)
				}
			}, "LD_LIBRARY_PATH="+standInWith(t, t.TempDir(), c.present...), c.setting)
		})
	}
}

func TestPipsLibrariesAreFound(t *testing.T) {
	needStandIn(t)
	environment := t.TempDir()
	standInWith(t, filepath.Join(environment, "lib/python3.12/site-packages/nvidia/cu13/lib"), "libnvrtc.so.13", "libcublas.so.13")
	alone(t, func() { open(t, 0, 1) }, "VIRTUAL_ENV="+environment, "LD_LIBRARY_PATH="+standInWith(t, t.TempDir(), "libcuda.so.1"))
}
