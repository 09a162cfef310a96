package checkpoint

import (
	"encoding/json"
	"fmt"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/internal/engine/state"
)

// source says where in a file a tensor's value is.
type source struct {
	into       state.Tensor
	info       *safetensors.TensorInfo // nil for all zeros
	transposed bool
}

func (s source) converts() bool { return s.info != nil && s.info.DType != storedTypes[s.into.DType] }

// reader is a file, or a model's shards, that rank 0 has open and whose tensors all ranks know.
type reader struct {
	ranks
	*header // of the first file, with the tensors of all
	path    string
	fileOf  map[*safetensors.TensorInfo]*storedFile // on rank 0
	piece   []byte
	stored  []byte // elements in the file's type
}

// opener opens and verifies what a path names, and says what to call that.
type opener func(path string) (name string, files []*storedFile, err error)

func openCheckpoint(path string) (string, []*storedFile, error) {
	file, err := openVerified(path)
	if err != nil {
		return "", nil, err
	}
	return file.Name(), []*storedFile{file}, nil
}

// reading keeps the files open for the duration of use, so they stay the same
// even if a save replaces them meanwhile.
func (r ranks) reading(path string, open opener, use func(*reader) error) error {
	var files []*storedFile
	var found struct {
		Name    string
		Headers [][]byte
	}
	var message []byte
	err := r.onRoot(func() (err error) {
		found.Name, files, err = open(path)
		if err != nil {
			return err
		}
		for _, file := range files {
			found.Headers = append(found.Headers, file.raw)
		}
		message, err = json.Marshal(found)
		return err
	})
	defer closeAll(files)
	if err != nil {
		return err
	}
	message, err = r.share(message)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(message, &found); err != nil {
		return err
	}
	f := &reader{ranks: r, path: found.Name, piece: make([]byte, state.PieceBytes), fileOf: map[*safetensors.TensorInfo]*storedFile{}}
	for i, raw := range found.Headers {
		h, err := parseHeader(raw)
		if err != nil {
			return err
		}
		if f.header == nil {
			f.header = &header{metadata: h.metadata, tensors: map[string]*safetensors.TensorInfo{}}
		}
		for name, info := range h.tensors {
			f.tensors[name] = info
			if r.isRoot() {
				f.fileOf[info] = files[i]
			}
		}
	}
	return use(f)
}

func closeAll(files []*storedFile) {
	for _, file := range files {
		file.Close()
	}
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
			if !s.converts() || s.info.DType.Size() <= uint64(s.into.DType.Size()) {
				continue
			}
			if err := s.into.InPieces(f.piece, func(offset int, piece []byte) error { return f.read(s, offset, piece) }); err != nil {
				return fmt.Errorf("%s: the tensor for %q: %w", f.path, s.into.Name, err)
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
			if err := f.broadcast(piece, root); err != nil {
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
	size := int(s.info.DType.Size())
	bytes := len(piece) / s.into.DType.Size() * size
	var elements []byte
	var err error
	switch {
	case s.transposed && offset == 0:
		// Every piece takes from every row, so this one tensor is read whole.
		rows, columns := int(s.info.Shape[0]), int(s.info.Shape[1])
		f.stored = resize(f.stored, rows*columns*size)
		err = f.readAt(f.stored, s.info, 0)
		f.stored = transposed(f.stored, rows, columns)
		fallthrough
	case s.transposed:
		elements = f.stored[offset*size:][:bytes]
	case s.converts():
		f.stored = resize(f.stored, bytes)
		elements, err = f.stored, f.readAt(f.stored, s.info, offset*size)
	default:
		return f.readAt(piece, s.info, offset*size)
	}
	if err != nil || !s.converts() {
		copy(piece, elements)
		return err
	}
	return convert(piece, storedTypes[s.into.DType], elements, s.info.DType, offset)
}

func (f *reader) readAt(dst []byte, info *safetensors.TensorInfo, skip int) error {
	file := f.fileOf[info]
	_, err := file.ReadAt(dst, int64(len(file.raw))+int64(info.DataOffsets[0])+int64(skip))
	return err
}
