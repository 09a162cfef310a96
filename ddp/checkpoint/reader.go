package checkpoint

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/nlpodyssey/safetensors"
	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// source says where in a file a tensor's value is.
type source struct {
	into       state.Tensor
	info       *safetensors.TensorInfo // nil for all zeros
	transposed bool
}

func (s source) converts() bool { return s.info != nil && s.info.DType != storedTypes[s.into.DType] }

// reader is a file that rank 0 has open and whose header all ranks know.
type reader struct {
	ranks
	*header
	path   string
	file   *storedFile // on rank 0
	piece  []byte
	stored []byte // elements as the file has them
}

// reading verifies and opens the file for the duration of use. It stays the
// same file even if a save replaces it meanwhile.
func (r ranks) reading(path string, use func(*reader) error) error {
	f := &reader{ranks: r, piece: make([]byte, state.PieceBytes)}
	var name, raw []byte
	err := r.onRoot(func() (err error) {
		if f.file, err = openVerified(path); err == nil {
			name, raw = []byte(f.file.Name()), f.file.raw
		}
		return err
	})
	if f.file != nil {
		defer f.file.Close()
	}
	if err != nil {
		return err
	}
	if name, err = agree.Broadcast(r.group, label, name, root); err != nil {
		return err
	}
	if raw, err = agree.Broadcast(r.group, label, raw, root); err != nil {
		return err
	}
	f.path = string(name)
	if f.header, err = parseHeader(raw); err != nil {
		return err
	}
	return use(f)
}

// approve is the last check before anything changes: that every rank could
// match the file to its run, that they match it alike, and that all values fit.
func (f *reader) approve(sources []source, matchErr error) error {
	if err := f.agree(matchErr); err != nil {
		return inFile(f.path, err)
	}
	tensors := make([]state.Tensor, len(sources))
	for i, s := range sources {
		tensors[i] = s.into
	}
	if err := f.agreeOn(tensors); err != nil {
		return err
	}
	return f.onRoot(func() error {
		for _, s := range sources {
			if s.converts() && s.info.DType.Size() > uint64(s.into.DType.Size()) {
				if err := s.into.InPieces(f.piece, func(offset int, piece []byte) error { return f.read(s, offset, piece) }); err != nil {
					return inFile(f.path, err)
				}
			}
		}
		return nil
	})
}

// copy writes the tensors on all ranks.
func (f *reader) copy(sources []source) error {
	for _, s := range sources {
		err := s.into.InPieces(f.piece, func(offset int, piece []byte) error {
			if err := f.onRoot(func() error { return f.read(s, offset, piece) }); err != nil {
				return err
			}
			if err := f.broadcast(piece); err != nil {
				return err
			}
			return f.agree(s.into.Write(offset, piece))
		})
		if err != nil {
			return fmt.Errorf("%s: stopped at tensor %q, so the run is only partly loaded: %w", f.path, s.into.Name, err)
		}
	}
	return nil
}

// read fills piece with a tensor's elements from offset on, in the model's type
// and order. Calls for one tensor come in order, starting from offset 0.
func (f *reader) read(s source, offset int, piece []byte) error {
	if s.info == nil {
		clear(piece)
		return nil
	}
	dtype, size := s.into.DType, int(s.info.DType.Size())
	count := len(piece) / dtype.Size()
	start := int64(len(f.raw)) + int64(s.info.DataOffsets[0])
	if !s.converts() && !s.transposed {
		_, err := f.file.ReadAt(piece, start+int64(offset*size))
		return err
	}

	index := func(i int) int { return i }
	var err error
	if s.transposed {
		// Every piece takes from every row, so this one tensor is read whole.
		rows, columns := int(s.info.Shape[0]), int(s.info.Shape[1])
		index = func(i int) int { return (offset+i)%rows*columns + (offset+i)/rows }
		if offset == 0 {
			err = f.readStored(start, rows*columns*size)
		}
	} else {
		err = f.readStored(start+int64(offset*size), count*size)
	}
	if err != nil {
		return err
	}
	if !s.converts() {
		for i := range count {
			copy(piece[i*size:(i+1)*size], f.stored[index(i)*size:])
		}
		return nil
	}
	value := floatReader(s.info.DType)
	for i := range count {
		x := value(f.stored[index(i)*size:])
		if dtype.Set(piece, i, x); math.IsInf(dtype.Get(piece, i), 0) && !math.IsInf(x, 0) {
			return fmt.Errorf("element %d for %q is %v, which is too large for %v", offset+i, s.into.Name, x, storedTypes[dtype])
		}
	}
	return nil
}

func (f *reader) readStored(start int64, bytes int) error {
	f.stored = slices.Grow(f.stored[:0], bytes)[:bytes]
	_, err := f.file.ReadAt(f.stored, start)
	return err
}

// floatReader returns the decoder of one element, or nil for a type that is not a float.
func floatReader(dtype safetensors.DType) func([]byte) float64 {
	order := binary.LittleEndian
	switch dtype {
	case safetensors.F16:
		return func(b []byte) float64 { return float64(float16.Frombits(order.Uint16(b)).Float32()) }
	case safetensors.BF16:
		return func(b []byte) float64 { return float64(math.Float32frombits(uint32(order.Uint16(b)) << 16)) }
	case safetensors.F32:
		return func(b []byte) float64 { return float64(math.Float32frombits(order.Uint32(b))) }
	case safetensors.F64:
		return func(b []byte) float64 { return math.Float64frombits(order.Uint64(b)) }
	}
	return nil
}
