// Package writable refuses, before any work, an output file that would fail after it.
package writable

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Check reports whether a file could be put at path, and leaves nothing there.
func Check(path string) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	probe, err := os.CreateTemp(filepath.Dir(path), ".probe")
	if err != nil {
		return fmt.Errorf("%s cannot be written: %w", path, errors.Unwrap(err))
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}
