package exec

import (
	"hash/crc32"

	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// mirror ties an External buffer on an accelerator to its host memory, so that
// binding means the same on every device: a run reads that memory, and leaves
// its results there.
type mirror struct {
	block *device.Block
	host  []byte
	// stale means that the host's side is the newer, and dirty the device's.
	stale, dirty bool
	// steady memory is sent only if its digest differs from the device's, or that is 0 for unknown.
	steady bool
	digest uint64
}

// needsSending reports, once for each binding, whether the device lacks what is bound.
func (m *mirror) needsSending() bool {
	if !m.stale {
		return false
	}
	held := m.digest
	m.stale, m.digest = false, 0
	if m.steady {
		m.digest = digest(m.host)
	}
	return m.digest == 0 || m.digest != held
}

// read is a copy to the host that the end of a run makes.
type read struct {
	dst []byte
	src device.Arg
}

// Point gives an External buffer the host memory that holds a run's output
// when the run returns.
func (e *Executor) Point(buffer *program.Buffer, memory []byte) error {
	return e.attach(buffer, memory, false)
}

// Bind makes host memory the contents of an External buffer. It is read during
// the next run that uses the buffer, and receives what runs write to it. After
// changing the memory, bind it again.
func (e *Executor) Bind(buffer *program.Buffer, memory []byte) error {
	return e.attach(buffer, memory, true)
}

// BindSteady is Bind for memory that seldom changes. An accelerator is sent it
// only if it has, which the host finds out while earlier instructions run.
func (e *Executor) BindSteady(buffer *program.Buffer, memory []byte) error {
	err := e.Bind(buffer, memory)
	if m := e.mirrors[buffer]; m != nil {
		m.steady = true
	}
	return err
}

func (e *Executor) attach(buffer *program.Buffer, memory []byte, isInput bool) error {
	block, err := e.Block(buffer)
	switch m := e.mirrors[buffer]; {
	case err != nil:
		return err
	case m != nil:
		m.host, m.stale, m.dirty, m.steady = memory, isInput, false, false
	case e.accelerator == nil:
		block.Host = memory
	case isInput:
		return e.Write(buffer, 0, memory)
	}
	return nil
}

// address returns where an element of a buffer is, once the device has all that was bound to it.
func (e *Executor) address(buffer *program.Buffer, offset int) (device.Arg, error) {
	block, err := e.Block(buffer)
	if m := e.mirrors[buffer]; m != nil && m.needsSending() {
		err = e.Device.Upload(device.Arg{Block: block}, m.host)
	}
	return device.Arg{Block: block, Offset: offset * buffer.DType.Size()}, err
}

// Read copies from a buffer, starting at an element. It waits for the device.
func (e *Executor) Read(dst []byte, buffer *program.Buffer, offset int) error {
	src, err := e.address(buffer, offset)
	if err != nil {
		return err
	}
	return e.Device.Download(dst, src)
}

// ReadAfterRun is a Read that the next run makes at its end, with no wait of its own.
func (e *Executor) ReadAfterRun(dst []byte, buffer *program.Buffer, offset int) error {
	src, err := e.address(buffer, offset)
	if err == nil {
		e.reads = append(e.reads, read{dst, src})
	}
	return err
}

func (e *Executor) forgetReads() {
	clear(e.reads)
	e.reads = e.reads[:0]
}

// Checksum returns a checksum of count floats of a buffer, from an element on.
// It is taken where they lie, and is the same on all devices of one kind.
func (e *Executor) Checksum(buffer *program.Buffer, offset, count int) (uint32, error) {
	src, err := e.address(buffer, offset)
	if err != nil || count == 0 {
		return 0, err
	}
	size := count * buffer.DType.Size()
	if e.accelerator != nil {
		return e.accelerator.Checksum(src, size)
	}
	return crc32.ChecksumIEEE(src.Block.Host[src.Offset:][:size]), nil
}

// Write copies to a buffer, starting at an element.
func (e *Executor) Write(buffer *program.Buffer, offset int, src []byte) error {
	dst, err := e.address(buffer, offset)
	if err != nil {
		return err
	}
	if m := e.mirrors[buffer]; m != nil {
		m.digest = 0
	}
	return e.Device.Upload(dst, src)
}

// Clear zeroes a State buffer.
func (e *Executor) Clear(buffer *program.Buffer) error {
	zeros := make([]byte, min(buffer.Bytes(), 1<<20))
	for done := 0; done < buffer.Bytes(); done += len(zeros) {
		if err := e.Write(buffer, done/buffer.DType.Size(), zeros[:min(len(zeros), buffer.Bytes()-done)]); err != nil {
			return err
		}
	}
	return nil
}

// sendInputs uploads what a task is the first to use. The tasks before it are
// queued by then, so they compute while the copy travels.
func (x *Executable) sendInputs(t *task) error {
	for _, m := range t.touched {
		if !m.needsSending() {
			continue
		}
		if err := x.accelerator.UploadAhead(device.Arg{Block: m.block}, m.host, x.begin); err != nil {
			return err
		}
	}
	for _, m := range t.written {
		m.dirty, m.digest = true, 0
	}
	return nil
}

// finish waits for the compute stream, and for all that the run copies to the host.
func (x *Executable) finish() error {
	compute := x.Device.Compute()
	if x.accelerator == nil {
		err := compute.Synchronize()
		for i := 0; i < len(x.reads) && err == nil; i++ {
			err = x.Device.Download(x.reads[i].dst, x.reads[i].src)
		}
		return err
	}
	for _, m := range x.results {
		if m.dirty {
			m.dirty, x.reads = false, append(x.reads, read{m.host, device.Arg{Block: m.block}})
		}
	}
	for _, r := range x.reads {
		if err := x.accelerator.DownloadLater(r.dst, r.src); err != nil {
			return err
		}
	}
	return compute.Synchronize()
}
