package checkpoint

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	pendingPrefix = ".lockstep-"
	pendingSuffix = ".partial"
)

// pendingFile takes its name only once it is complete and on disk.
type pendingFile struct{ *os.File }

// create starts a file beside path, and clears away those of killed saves.
func (p *pendingFile) create(path string) (err error) {
	if info, err := os.Stat(path); path == "" || err == nil && !info.Mode().IsRegular() {
		return errors.New("the path must name a regular file")
	}
	dir := filepath.Dir(path)
	if err := makeDir(dir); err != nil {
		return err
	}
	entries, _ := os.ReadDir(dir) // tidying is no reason to fail a save
	for _, entry := range entries {
		if name := entry.Name(); entry.Type().IsRegular() && strings.HasPrefix(name, pendingPrefix) && strings.HasSuffix(name, pendingSuffix) {
			removeUnlessHeld(filepath.Join(dir, name))
		}
	}
	// Another job's save may tidy the new file away in the instant before it is held.
	for range 10 {
		p.abandon()
		name := filepath.Join(dir, pendingPrefix+rand.Text()+pendingSuffix)
		if p.File, err = os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666); err != nil {
			return err
		}
		if hold(p.File) {
			if _, err := os.Stat(name); err == nil {
				return nil
			}
		}
	}
	return errors.New("another process keeps removing the temporary file")
}

func (p *pendingFile) commit(path string) error {
	if err := p.Sync(); err != nil {
		return err
	}
	if err := renameAndClose(p.File, path); err != nil {
		return err
	}
	p.File = nil
	return syncDir(filepath.Dir(path))
}

// abandon removes the file, unless it was committed or never created.
func (p *pendingFile) abandon() {
	if p.File != nil {
		p.Close()
		os.Remove(p.Name())
	}
}

// makeDir is os.MkdirAll whose new directories survive a power cut.
func makeDir(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	return syncDir(parent)
}
