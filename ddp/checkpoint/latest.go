package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/lockstep/lockstep/internal/engine/state"
)

// Latest returns the path of the checkpoint in dir that training reached last,
// whatever its name. It goes by the files' contents, so copying them changes
// nothing: a fine-tune or a new run comes after those that were there before it,
// and within a run the checkpoint with more steps is the later.
//
// If dir has none or does not exist, the error matches fs.ErrNotExist. A damaged
// header is an error, so that a run never goes back to an older checkpoint
// unnoticed. Latest is not collective.
func Latest(dir string) (string, error) {
	path, err := latest(dir)
	if err != nil {
		return "", fmt.Errorf("checkpoint: %w", err)
	}
	return path, nil
}

// candidate is a checkpoint in a directory.
type candidate struct {
	path              string
	generation, steps int64
	modified          time.Time
}

func (c candidate) compareProgress(other candidate) int {
	return cmp.Or(cmp.Compare(c.generation, other.generation), cmp.Compare(c.steps, other.steps))
}

// usualness puts the usual suffix ahead among equals, since another may mark a copy.
func (c candidate) usualness() int {
	if strings.HasSuffix(c.path, extension) {
		return 1
	}
	return 0
}

func latest(dir string) (string, error) {
	found, err := checkpointsIn(dir)
	if err != nil {
		return "", err
	}
	if len(found) == 0 {
		return "", fmt.Errorf("%s holds no checkpoint: %w", dir, fs.ErrNotExist)
	}
	return slices.MaxFunc(found, func(a, b candidate) int {
		return cmp.Or(a.compareProgress(b), cmp.Compare(a.usualness(), b.usualness()), a.modified.Compare(b.modified), cmp.Compare(a.path, b.path))
	}).path, nil
}

// checkpointsIn lists the sound checkpoints, and reports the first damaged one.
func checkpointsIn(dir string) (found []candidate, damage error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		name := entry.Name()
		path, hidden := filepath.Join(dir, name), strings.HasPrefix(name, ".")
		usual := strings.HasSuffix(name, extension) && !hidden
		if entry.IsDir() || strings.HasPrefix(name, pendingPrefix) || !usual && !mentionsFormat(path) {
			continue
		}
		c, isCheckpoint, err := examine(path)
		// Copies on their way in, and files that were put aside, have such names as
		// .run.safetensors.x7Qe and run.safetensors.bad.
		putAside := !usual && (hidden || strings.Contains(name, extension))
		switch {
		case err != nil && !putAside && damage == nil:
			// Not wrapped: a dangling link must not pass for an empty directory.
			damage = errors.New(err.Error() + "; move that file out of the directory to use the others")
		case err == nil && isCheckpoint:
			found = append(found, c)
		}
	}
	return found, damage
}

// mentionsFormat reports whether a file of any name starts as a checkpoint does, damaged or not.
func mentionsFormat(path string) bool {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var start [lengthBytes + 2]byte
	_, err = io.ReadFull(file, start[:])
	length := binary.LittleEndian.Uint64(start[:])
	if err != nil || length > maxHeaderBytes || string(start[lengthBytes:]) != `{"` {
		return false
	}
	text, err := io.ReadAll(io.LimitReader(file, int64(length)))
	// One that is cut off inside its header may have lost the key.
	return err != nil || uint64(len(text))+2 < length || bytes.Contains(text, []byte(`"`+reservedPrefix))
}

func examine(path string) (c candidate, isCheckpoint bool, err error) {
	file, err := open(path)
	if err != nil {
		return c, false, err
	}
	defer file.Close()
	if !file.ours() {
		return c, false, nil
	}
	r, err := file.record()
	if err != nil {
		return c, true, inFile(path, err)
	}
	info, err := file.Stat()
	if err != nil {
		return c, true, err
	}
	return candidate{path, r.Generation, r.Steps, info.ModTime()}, true, nil
}

// placeAfterOthers returns the position with a generation that makes a save to
// path the latest in its directory. Say base.safetensors has generation 0 and
// 9,000 steps, and a new run is at step 50: it takes generation 1, and keeps it.
// A model that has not been trained at all is never put ahead of one that has.
func placeAfterOthers(at state.Position, path string) state.Position {
	dir := filepath.Dir(path)
	if at.LatestIn == dir || at.Steps == 0 && at.Generation == 0 {
		return at
	}
	others, _ := checkpointsIn(dir) // another file's damage is no reason to fail a save
	for _, other := range others {
		if other.path != filepath.Clean(path) && other.compareProgress(candidate{generation: at.Generation, steps: at.Steps}) > 0 {
			at.Generation = other.generation + 1
		}
	}
	at.LatestIn = dir
	return at
}
