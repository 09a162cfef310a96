package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Latest returns the path of the checkpoint in dir that has made the most
// steps, going by the contents of its *.safetensors files; among equals, the
// last by name. If dir has none or does not exist, the error matches
// fs.ErrNotExist. A damaged header is an error, so that a run never goes back
// to an older checkpoint unnoticed. Latest is not collective.
func Latest(dir string) (string, error) {
	path, err := latest(dir)
	if err != nil {
		return "", fmt.Errorf("checkpoint: %w", err)
	}
	return path, nil
}

// ReadMetadata returns the metadata that was given to Save, or that another
// program put in a safetensors file. It checks the file as Load does, and path
// may likewise be a directory. It needs no machine and is not collective.
func ReadMetadata(path string) (map[string]string, error) {
	file, err := openVerified(path)
	if err != nil {
		return nil, fmt.Errorf("checkpoint: %w", err)
	}
	defer file.Close()
	return file.callersMetadata(), nil
}

func latest(dir string) (string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	best, most := "", int64(0)
	for _, entry := range entries {
		if entry.IsDir() || !strings.HasSuffix(entry.Name(), extension) || strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		steps, err := stepsIn(path)
		if err != nil {
			// Not wrapped: a dangling link must not pass for an empty directory.
			return "", errors.New(err.Error() + "; move that file away to use the others")
		}
		if steps >= most {
			best, most = path, steps
		}
	}
	if best == "" {
		return "", fmt.Errorf("%s holds no checkpoint: %w", dir, fs.ErrNotExist)
	}
	return best, nil
}

// stepsIn gives -1 for a safetensors file that is not a checkpoint.
func stepsIn(path string) (int64, error) {
	file, err := open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	if !file.ours() {
		return -1, nil
	}
	r, err := file.record()
	return r.Steps, inFile(path, err)
}

// storedFile is an open safetensors file.
type storedFile struct {
	*os.File
	*header
}

func open(path string) (*storedFile, error) {
	// Opening a named pipe would wait for a writer.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	var h *header
	if err == nil {
		h, err = readHeader(file, info.Size())
	}
	if err != nil {
		return nil, cmp.Or(inFile(path, err), file.Close())
	}
	return &storedFile{file, h}, nil
}

// openVerified opens a file, or a directory's latest, and reads it through once.
func openVerified(path string) (*storedFile, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		if path, err = latest(path); err != nil {
			return nil, err
		}
	}
	file, err := open(path)
	if err != nil {
		return nil, err
	}
	if err := file.verify(file); err != nil {
		return nil, cmp.Or(inFile(path, err), file.Close())
	}
	return file, nil
}

func inFile(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", path, err)
}
