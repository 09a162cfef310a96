//go:build gpu

package gpu

import (
	"debug/elf"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/ddp"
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

func TestNCCLMustBeSafeForTwoCommunicators(t *testing.T) {
	needStandIn(t)
	for version, want := range map[string]string{"22501": "NCCL 2.25 (libnccl.so.2) is too old: install NCCL 2.26.2", "22602": "\nNCCL 2.26 (libnccl.so.2)\n"} {
		t.Run(version, func(t *testing.T) {
			alone(t, func() {
				if report := strings.Join(cuda.Probe(), "\n") + "\n"; !strings.Contains(report, want) {
					t.Error(report)
				}
			}, "STANDIN_NCCL="+version)
		})
	}
}

func TestAnOldGPUGetsCUDA12AndFullPrecision(t *testing.T) {
	needStandIn(t)
	alone(t, func() {
		if report := strings.Join(cuda.Probe(), "\n"); !strings.Contains(report, "libnvrtc.so.12") || !strings.Contains(report, "libcublas.so.12") {
			t.Error(report)
		}
		m, twin := newTower(70, 1), newTower(70, 1)
		got, want := m.lossAfter(t, m.machine(t, ddp.WithDevice(ddp.CUDA), ddp.WithPrecision(ddp.BF16))), twin.lossAfter(t, twin.machine(t))
		if !(math.Abs(got-want) < 1e-6*want) {
			t.Errorf("the loss is %v, but %v on the CPU", got, want)
		}
	}, "STANDIN_ARCH=70")
}

func TestAGPUThatNVRTCLacksIsExplained(t *testing.T) {
	needStandIn(t)
	for arch, want := range map[string][]string{
		"70":  {"CUDA 13 has dropped sm_70", "nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12"},
		"120": {"older than this GPU", "sm_120", "upgrade"},
	} {
		t.Run(arch, func(t *testing.T) {
			alone(t, func() {
				_, err := cuda.Open(0, 1, device.FullPrecision)
				wantError(t, err, want...)
			}, "STANDIN_ARCH="+arch, "LD_LIBRARY_PATH="+standInWith(t, t.TempDir(), "libcuda.so.1", "libnvrtc.so.13", "libcublas.so.13"))
		})
	}
}

func TestPipsLibrariesAreFound(t *testing.T) {
	needStandIn(t)
	environment := t.TempDir()
	standInWith(t, filepath.Join(environment, "lib/python3.12/site-packages/nvidia/cu13/lib"), "libnvrtc.so.13", "libcublas.so.13")
	alone(t, func() { open(t, 0, 1) }, "VIRTUAL_ENV="+environment, "LD_LIBRARY_PATH="+standInWith(t, t.TempDir(), "libcuda.so.1"))
}
