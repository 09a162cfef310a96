//go:build gpu && linux && cgo

package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
)

// gpu implements device.Accelerator.
type gpu struct {
	hold          *native.GPU
	precision     device.Precision
	compute, comm stream
	// uploads carries inputs beside the compute stream, which waits for uploaded.
	uploads           cu.Stream
	uploaded          cu.Event
	blas              *native.BLAS
	clock             clock
	staging, ahead    staging // of the compute stream, and of uploads
	modules           modules
	scratch, counters *device.Block

	blocks map[*device.Block]struct{}
	events []*event
	groups []group

	failure error
	closed  bool
}

// group pairs the ranks of a collective with their communicator.
type group struct {
	ranks        *comm.Comm
	communicator *nccl.Communicator
}

// firstWithTensorCores is the first compute capability that has TF32 and bfloat16.
const firstWithTensorCores = 80

// Open returns the GPU of the rank that is number localRank among the
// localWorldSize on this host. NCCL is not needed until a collective is.
func Open(localRank, localWorldSize int, precision device.Precision) (device.Device, error) {
	hold, err := native.OpenGPU(localRank, localWorldSize)
	if err != nil {
		return nil, err
	}
	d := &gpu{hold: hold, blocks: make(map[*device.Block]struct{})}
	d.compute.gpu, d.comm.gpu = d, d
	if hold.Arch >= firstWithTensorCores {
		d.precision = precision
	}
	d.Enter()
	err = d.start()
	d.Leave()
	if err != nil {
		_ = d.Close() // err says more
		return nil, err
	}
	return d, nil
}

func (d *gpu) start() error {
	compiler, compilerErr := native.NVRTC()
	_, blasErr := native.CuBLAS()
	if err := errors.Join(compilerErr, blasErr); err != nil {
		return err
	}
	if err := native.CheckArch(d.hold.Arch); err != nil {
		return err
	}
	d.modules = newModules(compiler, d.hold.Arch)
	var errs [4]error
	d.compute.queue, errs[0] = native.NewStream(false)
	d.comm.queue, errs[1] = native.NewStream(true)
	d.uploads, errs[2] = native.NewStream(false)
	d.uploaded, errs[3] = cu.MakeEvent(cu.DisableTiming)
	if err := errors.Join(errs[:]...); err != nil {
		return d.fail("making streams", err)
	}
	blas, err := native.NewBLAS(d.compute.queue)
	if err != nil {
		return d.fail("starting cuBLAS", err)
	}
	d.blas = blas
	return d.fail("starting", errors.Join(d.clock.open(), d.staging.open(d.compute.queue), d.ahead.open(d.uploads)))
}

func (d *gpu) Traits() device.Traits  { return device.Traits{Name: "cuda", FusesAttention: true} }
func (d *gpu) Compute() device.Stream { return &d.compute }
func (d *gpu) Comm() device.Stream    { return &d.comm }
func (d *gpu) Enter()                 { _ = d.fail("making the context current", d.hold.Enter()) }
func (d *gpu) Leave()                 { d.hold.Leave() }

// fail records the first error, tells the other ranks, and returns the
// device's failure. It does nothing if err is nil.
func (d *gpu) fail(doing string, err error) error {
	if err == nil {
		return nil
	}
	if d.err() == nil {
		d.failure = fmt.Errorf("GPU %d, %s: %w", d.hold.Ordinal, doing, err)
		for _, g := range d.groups {
			g.ranks.Abort(d.failure)
		}
	}
	return d.failure
}

// err returns the failure of the device or of any communicator.
func (d *gpu) err() error {
	for i := 0; d.failure == nil && i < len(d.groups); i++ {
		d.failure = d.groups[i].communicator.Err()
	}
	return d.failure
}

// await waits for the GPU to reach a point. Kernels run long
// after their launch, so a fault that shows here may be any earlier one's.
func (d *gpu) await(point native.Point) error {
	return d.fail("running kernels", point.Await(d.err))
}

// Close lets the collectives in flight finish, since other ranks need them.
func (d *gpu) Close() error {
	if d.closed {
		return nil
	}
	d.closed = true
	defer d.hold.Close()
	d.Enter()
	defer d.Leave()
	failed := d.err() != nil
	var late error
	if !failed {
		late = d.comm.Synchronize()
	}
	for _, g := range d.groups {
		g.communicator.Close()
	}
	d.groups, d.failure = nil, cmp.Or(d.failure, errors.New("the CUDA device is closed"))
	if err := native.Drain(d.compute.queue, d.comm.queue, d.uploads); err != nil {
		return err
	}
	if err := d.release(); !failed {
		return cmp.Or(late, err)
	}
	return nil // after a fault every call repeats it, and it has been reported
}

func (d *gpu) release() error {
	errs := []error{d.modules.close(), d.staging.close(), d.ahead.close(), d.clock.close(), native.DestroyEvent(&d.uploaded), native.DestroyStream(&d.uploads)}
	if d.blas != nil {
		errs = append(errs, d.blas.Close())
	}
	for block := range d.blocks {
		errs = append(errs, d.free(block))
	}
	for _, e := range d.events {
		errs = append(errs, native.DestroyEvent(&e.marker))
	}
	return errors.Join(append(errs, native.DestroyStream(&d.compute.queue), native.DestroyStream(&d.comm.queue))...)
}
