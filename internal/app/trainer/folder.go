package trainer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

const (
	checkpointName = "checkpoint.safetensors"
	lockName       = ".lock"
)

// CheckpointPath returns the file that the run saves to, or "" if it does not save.
func (s Settings) CheckpointPath() string {
	if s.Checkpoint == "" {
		return ""
	}
	return filepath.Join(s.Checkpoint, checkpointName)
}

// claim locks a file until the run is closed or its process dies, so that no
// other job writes in the folder that the named flag gave.
func (r *Run) claim(path, flag string) error {
	// NFS locks only files that are open for writing.
	lock, folder := flock.New(path, flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o666)), filepath.Dir(path)
	locked, err := lock.TryLock()
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		r.log.Warn().Msgf("the file system of %s has no locks: make sure that no other job writes there", folder)
	case err != nil:
		return fmt.Errorf("%s cannot be locked against other jobs: %w", folder, err)
	case !locked:
		return fmt.Errorf("another job is using the folder %s: wait for it to end, or give another %s folder", folder, flag)
	}
	r.locks = append(r.locks, lock)
	return nil
}

// openFolder claims the checkpoint folder, and returns the record there, or ""
// if there is none.
func (r *Run) openFolder() (string, error) {
	folder := r.settings.Checkpoint
	if folder == "" || r.group.Rank() > 0 {
		return "", nil
	}
	if err := r.claim(filepath.Join(folder, lockName), "--checkpoint"); err != nil {
		return "", err
	}
	text, err := readRecord(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return text, err
}
