//go:build unix

package checkpoint

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// hold marks a file as in use until it is closed or its process dies. It
// reports false only if another holds it: some file systems have no locks.
func hold(file *os.File) bool {
	return !errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// removeUnlessHeld spares the file of a save that is still going on.
func removeUnlessHeld(path string) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer file.Close()
	if hold(file) {
		os.Remove(path)
	}
}

func renameAndClose(file *os.File, path string) error {
	return errors.Join(os.Rename(file.Name(), path), file.Close())
}

func syncDir(dir string) error {
	file, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	// File systems that cannot sync a directory say so in two ways.
	if err := file.Sync(); !errors.Is(err, unix.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}
