// Package secret finds the secret by which a job's ranks know each other, where DDP_TOKEN gives none.
package secret

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Default returns the user's own secret and the file that holds it, which it
// makes on first use. A job of one host needs no home: it can keep the file in
// the temporary folder.
func Default(oneHost bool) (secret, path string, err error) {
	folder, err := os.UserConfigDir()
	if err == nil {
		path = filepath.Join(folder, "lockstep", "token")
		secret, err = load(path)
	}
	if err != nil && oneHost {
		path = filepath.Join(os.TempDir(), fmt.Sprint("lockstep-", os.Getuid()), "token")
		err = claimFolder(filepath.Dir(path))
		if err == nil {
			secret, err = load(path)
		}
	}
	if err != nil {
		return "", "", fmt.Errorf("the job has no secret: %w; or set DDP_TOKEN to one random string on all hosts", err)
	}
	return secret, path, nil
}

// claimFolder makes sure that no other user has prepared a folder in a place where all may write.
func claimFolder(path string) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return fmt.Errorf("%w; set TMPDIR to a writable folder", err)
	}
	folder, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("%w; delete it", err)
	}
	defer folder.Close()
	return checkPrivate(folder)
}

func load(path string) (string, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := create(path); err != nil {
			return "", fmt.Errorf("%w; make that folder writable", err)
		}
		file, err = os.Open(path)
	}
	if err != nil {
		return "", fmt.Errorf("%w; make it readable", err)
	}
	defer file.Close()
	if err := checkPrivate(file); err != nil {
		return "", err
	}
	text, err := io.ReadAll(file)
	if err != nil {
		return "", err
	}
	// An editor may have added a byte order mark or a line end to a copy.
	secret := strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
	if secret == "" {
		return "", fmt.Errorf("%s is empty; delete it", path)
	}
	return secret, nil
}

// create links a finished file into place. Of ranks that do so at once, even
// over NFS, one wins, and none sees half a secret.
func create(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "draft")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = fmt.Fprintln(draft, rand.Text()+rand.Text())
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
