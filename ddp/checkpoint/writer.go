package checkpoint

import (
	"cmp"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// export says how a tensor goes into a file.
type export struct {
	from state.Tensor
	as   state.Tensor // its name, type and shape there
	// rework, if not nil, takes the whole tensor in the model's type and returns what to write.
	rework func(whole []byte) ([]byte, error)
}

// write is collective. Only the root calls metadata.
func (r ranks) write(path string, exports []export, metadata func() (map[string]string, error)) error {
	// Wider types go first, so that a reader who maps the file finds all aligned.
	// The names make the file the same wherever the optimizer runs.
	slices.SortFunc(exports, func(a, b export) int {
		return cmp.Or(cmp.Compare(b.as.DType.Size(), a.as.DType.Size()), cmp.Compare(a.as.Name, b.as.Name))
	})
	w := writer{path: path}
	for _, e := range exports {
		w.tensors = append(w.tensors, e.as)
	}
	if err := r.agreeOn(w.tensors); err != nil {
		return err
	}
	defer w.file.abandon()
	if err := r.onRoot(func() error { return w.start(metadata) }); err != nil {
		return err
	}
	buffer := make([]byte, state.PieceBytes)
	for _, e := range exports {
		err := e.from.InPieces(buffer, func(offset int, piece []byte) error {
			err := e.from.Read(offset, piece)
			if err == nil && r.isRoot() {
				err = w.add(e, offset, piece)
			}
			return r.agree(err)
		})
		if err != nil {
			return fmt.Errorf("tensor %q: %w", e.from.Name, err)
		}
	}
	return r.onRoot(w.finish)
}

// writer is rank 0's side of a save.
type writer struct {
	path      string
	tensors   []state.Tensor
	metadata  map[string]string
	file      pendingFile
	sum       hash.Hash32
	whole     []byte // of a tensor that is reworked, so far
	converted []byte
}

func (w *writer) start(metadata func() (map[string]string, error)) (err error) {
	w.metadata, err = metadata()
	if err != nil {
		return err
	}
	raw, err := encodeHeader(w.tensors, w.metadata)
	if err != nil {
		return err
	}
	if err := w.file.create(w.path); err != nil {
		return inFile(w.path, err)
	}
	w.sum = crc32.New(castagnoli)
	return w.write(raw)
}

// add takes the next piece of a tensor.
func (w *writer) add(e export, offset int, piece []byte) (err error) {
	size := e.from.DType.Size()
	if e.rework != nil {
		total := prim.Count(e.from.Shape) * size
		w.whole = append(slices.Grow(w.whole[:offset*size], total-offset*size), piece...)
		if len(w.whole) < total {
			return nil
		}
		offset = 0
		piece, err = e.rework(w.whole)
		if err != nil {
			return err
		}
	}
	if err := checkFinite(e.from, offset, piece); err != nil {
		return err
	}
	if e.as.DType == e.from.DType {
		return w.write(piece)
	}
	w.converted = resize(w.converted, len(piece)/size*e.as.DType.Size())
	if err := convert(w.converted, storedTypes[e.as.DType], piece, storedTypes[e.from.DType], offset); err != nil {
		return err
	}
	return w.write(w.converted)
}

// checkFinite keeps a run that has blown up from replacing a good file. A weight
// that is not trained may be a mask, and hold infinities.
func checkFinite(t state.Tensor, offset int, piece []byte) error {
	allowsInfinity := t.Role == state.Weight && !t.Trained
	at := -1
	switch t.DType {
	case prim.Float32:
		at = firstNonFinite(prim.As[float32](piece), allowsInfinity)
	case prim.Float64:
		at = firstNonFinite(prim.As[float64](piece), allowsInfinity)
	}
	if at < 0 {
		return nil
	}
	return fmt.Errorf("element %d is %v, so the run has diverged; nothing was written, and any earlier file is kept", offset+at, t.DType.Get(piece, at))
}

func firstNonFinite[T float32 | float64](elements []T, allowsInfinity bool) int {
	for i, x := range elements {
		if x*0 != 0 && !(allowsInfinity && math.IsInf(float64(x), 0)) {
			return i
		}
	}
	return -1
}

func (w *writer) write(data []byte) error {
	_, err := io.MultiWriter(w.sum, w.file).Write(data)
	return inFile(w.path, err)
}

// finish writes a checkpoint's header again, now that the checksum is known.
func (w *writer) finish() error {
	if w.metadata[checksumKey] != "" {
		w.metadata[checksumKey] = checksumDigits(w.sum.Sum32())
		raw, err := encodeHeader(w.tensors, w.metadata)
		if err == nil {
			_, err = w.file.WriteAt(raw, 0)
		}
		if err != nil {
			return inFile(w.path, err)
		}
	}
	return inFile(w.path, w.file.commit(w.path))
}
