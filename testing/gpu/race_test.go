//go:build gpu

package gpu

import (
	"strings"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// The middle thread reads what its neighbours write, and all is well unless both
// come after it. Neither running the threads forwards nor backwards shows that.
const neighbours = `extern "C" __global__ void __launch_bounds__(THREADS) neighbours(float* out) {
__shared__ float marks[THREADS];
marks[threadIdx.x] = 0;
__syncthreads();
marks[threadIdx.x] = 1;
BARRIER;
if (threadIdx.x == 100) out[blockIdx.x] = fn_max(marks[99], marks[101]);
}
`

func TestTheStandInShowsARaceInsideAKernel(t *testing.T) {
	needStandIn(t)
	const blocks = 8
	d := open(t, 0, 1)
	stream, err := native.NewStream(false)
	must(t, err)
	defer func() { must(t, stream.Destroy()) }()
	out := upload(t, d, make([]float32, blocks))
	must(t, d.Compute().Synchronize())
	wrongUnder := func(barrier string) (wrong int) {
		image, err := native.Compile(codegen.Unit(strings.Replace(neighbours, "BARRIER", barrier, 1)), 90)
		must(t, err)
		module, err := cu.LoadData(string(image))
		must(t, err)
		defer func() { must(t, module.Unload()) }()
		function, err := module.Function("neighbours")
		must(t, err)
		for range 30 {
			address := out.Addr
			must(t, function.Launch(blocks, 1, 1, codegen.Threads, 1, 1, 0, stream, []unsafe.Pointer{unsafe.Pointer(&address)}))
			must(t, native.Drain(stream))
			for _, mark := range download[float32](t, d, out) {
				wrong += int(1 - mark)
			}
		}
		return wrong
	}
	if sound, racy := wrongUnder("__syncthreads()"), wrongUnder(""); sound != 0 || racy == 0 {
		t.Errorf("%d blocks went wrong with the barrier, and %d without", sound, racy)
	}
}
