//go:build gpu && linux && cgo

package cuda

import (
	"errors"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

const (
	slabCount = 4
	slabBytes = 4 << 20
	allSlabs  = -1
	// smallUpload travels in less time than it takes to order two streams.
	smallUpload = 32 << 10
)

// staging is a ring of pinned slabs for one stream. Only copies to and from
// pinned memory are asynchronous, and while the GPU works on one slab the host
// works on the next.
type staging struct {
	queue  cu.Stream
	memory []byte
	// released fires when a slab's copies have finished.
	released   [slabCount]cu.Event
	slab, used int
	arriving   []download // oldest first
}

// download is a piece of a slab that the GPU fills, and where it belongs.
type download struct {
	dst, piece []byte
	slab       int
}

func (s *staging) open(queue cu.Stream) (err error) {
	s.queue = queue
	s.memory, err = native.AllocPinned(slabCount * slabBytes)
	for i := 0; i < slabCount && err == nil; i++ {
		s.released[i], err = cu.MakeEvent(cu.DisableTiming)
	}
	return err
}

func (s *staging) close() error {
	errs := []error{native.FreePinned(s.memory)}
	for i := range s.released {
		errs = append(errs, native.DestroyEvent(&s.released[i]))
	}
	return errors.Join(errs...)
}

// deliver completes the downloads of the oldest slab, or of all, after a wait
// for them. If that failed, it drops them.
func (s *staging) deliver(slab int, failure error) {
	done := 0
	for ; done < len(s.arriving) && (slab == allSlabs || s.arriving[done].slab == slab); done++ {
		if failure == nil {
			copy(s.arriving[done].dst, s.arriving[done].piece)
		}
	}
	s.arriving = slices.Delete(s.arriving, 0, done)
}

// stage returns pinned memory for the next piece of a copy of size bytes.
func (d *gpu) stage(s *staging, size int) ([]byte, error) {
	if err := d.err(); err != nil {
		return nil, err
	}
	size = min(size, slabBytes)
	if s.used+size > slabBytes {
		if err := s.released[s.slab].Record(s.queue); err != nil {
			return nil, d.fail("recording an event", err)
		}
		s.slab, s.used = (s.slab+1)%slabCount, 0
		err := d.await(native.Point{Event: s.released[s.slab]})
		s.deliver(s.slab, err)
		if err != nil {
			return nil, err
		}
	}
	piece := s.memory[s.slab*slabBytes+s.used:][:size]
	s.used += prim.RoundUp(size, 256)
	return piece, nil
}

func (d *gpu) Upload(dst device.Arg, src []byte) error { return d.upload(&d.staging, dst, src) }

func (d *gpu) UploadAhead(dst device.Arg, src []byte, after device.Event) error {
	if len(src) <= smallUpload || d.err() != nil {
		return d.Upload(dst, src)
	}
	if err := d.uploads.Wait(after.(*event).marker, 0); err != nil {
		return d.fail("waiting for an event", err)
	}
	if err := d.upload(&d.ahead, dst, src); err != nil {
		return err
	}
	if err := d.uploaded.Record(d.uploads); err != nil {
		return d.fail("recording an event", err)
	}
	return d.fail("waiting for an event", d.compute.queue.Wait(d.uploaded, 0))
}

func (d *gpu) upload(s *staging, dst device.Arg, src []byte) error {
	for len(src) > 0 {
		piece, err := d.stage(s, len(src))
		if err != nil {
			return err
		}
		copy(piece, src)
		err = cu.MemcpyHtoDAsync(cu.DevicePtr(addressOf(&dst)), unsafe.Pointer(&piece[0]), int64(len(piece)), s.queue)
		if err != nil {
			return d.fail("copying to the GPU", err)
		}
		src, dst.Offset = src[len(piece):], dst.Offset+len(piece)
	}
	return nil
}

func (d *gpu) Download(dst []byte, src device.Arg) error {
	if err := d.DownloadLater(dst, src); err != nil {
		return err
	}
	return d.compute.Synchronize()
}

func (d *gpu) DownloadLater(dst []byte, src device.Arg) error {
	for s := &d.staging; len(dst) > 0; {
		piece, err := d.stage(s, len(dst))
		if err != nil {
			return err
		}
		err = cu.MemcpyDtoHAsync(unsafe.Pointer(&piece[0]), cu.DevicePtr(addressOf(&src)), int64(len(piece)), s.queue)
		if err != nil {
			return d.fail("copying from the GPU", err)
		}
		s.arriving = append(s.arriving, download{dst, piece, s.slab})
		dst, src.Offset = dst[len(piece):], src.Offset+len(piece)
	}
	return nil
}
