package checkpoint

import (
	"cmp"
	"fmt"
	"os"
)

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
	if isDir(path) {
		newest, err := latest(path)
		if err != nil {
			return nil, err
		}
		path = newest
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

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func inFile(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", path, err)
}
