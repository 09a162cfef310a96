package checkpoint

import (
	"cmp"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"slices"

	"github.com/lockstep/lockstep/internal/engine/state"
)

// Save writes the run and the caller's metadata to path, making its directory
// if need be. When it returns nil the file is on disk. Until the new file is
// complete, whatever was at path stays as it was, even through a kill or a full
// disk. End the name in ".safetensors" for Latest to find it.
//
// Metadata may be nil; keys that start with "lockstep." are reserved.
func Save(path string, run Run, metadata map[string]string) error {
	return run.with("save", func(o *opened) error {
		tensors := slices.Clone(o.tensors)
		if o.optimizer != nil {
			tensors = append(tensors, o.optimizer.Moments()...)
		}
		// Wider types go first, so that a reader who maps the file finds all aligned.
		// The names make the file the same wherever the optimizer runs.
		slices.SortFunc(tensors, func(a, b state.Tensor) int {
			return cmp.Or(cmp.Compare(b.DType.Size(), a.DType.Size()), cmp.Compare(a.Name, b.Name))
		})
		if err := o.agreeOn(tensors); err != nil {
			return err
		}

		w := writer{path: path, tensors: tensors}
		defer w.file.abandon()
		if err := o.onRoot(func() error { return w.start(metadata, o.record()) }); err != nil {
			return err
		}
		buffer := make([]byte, state.PieceBytes)
		for _, t := range tensors {
			err := t.InPieces(buffer, func(offset int, piece []byte) error {
				err := t.Read(offset, piece)
				if err == nil && o.isRoot() {
					err = w.write(piece)
				}
				return o.agree(err)
			})
			if err != nil {
				return fmt.Errorf("tensor %q: %w", t.Name, err)
			}
		}
		return o.onRoot(w.finish)
	})
}

func (o *opened) record() record {
	at := o.machine.Position()
	r := record{Steps: at.Steps, Seed: at.Seed, Draws: at.Draws}
	if o.optimizer != nil {
		progress := o.optimizer.Progress()
		r.Optimizer = &optimizerRecord{Kind: kindOf(o.optimizer.Rule()), Steps: progress.Steps, Rate: progress.Rate}
	}
	if o.sampler != nil {
		r.Sampler = new(samplerRecord(o.sampler.Position()))
	}
	return r
}

// writer is rank 0's side of a save.
type writer struct {
	path     string
	tensors  []state.Tensor
	metadata map[string]string
	file     pendingFile
	sum      hash.Hash32
}

func (w *writer) start(metadata map[string]string, r record) (err error) {
	if w.metadata, err = withRecord(metadata, r); err != nil {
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

func (w *writer) write(data []byte) error {
	_, err := io.MultiWriter(w.sum, w.file).Write(data)
	return inFile(w.path, err)
}

// finish writes the header again, now that the checksum is known.
func (w *writer) finish() error {
	w.metadata[checksumKey] = checksumDigits(w.sum.Sum32())
	raw, err := encodeHeader(w.tensors, w.metadata)
	if err == nil {
		_, err = w.file.WriteAt(raw, 0)
	}
	if err == nil {
		err = w.file.commit(w.path)
	}
	return inFile(w.path, err)
}
