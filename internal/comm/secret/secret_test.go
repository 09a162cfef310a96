//go:build unix

package secret

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

func newHome(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("TMPDIR", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", "")
}

func mustDefault(t *testing.T, oneHost bool) (secret, path string) {
	t.Helper()
	secret, path, err := Default(oneHost)
	if err != nil {
		t.Error(err)
	}
	return secret, path
}

func TestRanksThatStartTogetherGetOneSecret(t *testing.T) {
	newHome(t)
	secrets := make([]string, 16)
	var ranks sync.WaitGroup
	for i := range secrets {
		ranks.Go(func() { secrets[i], _ = mustDefault(t, false) })
	}
	ranks.Wait()
	first, path := mustDefault(t, true)
	if len(first) < 32 || slices.ContainsFunc(secrets, func(s string) bool { return s != first }) {
		t.Errorf("the secrets are %q, and then %q", secrets, first)
	}
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
	newHome(t)
	if other, _ := mustDefault(t, false); other == first {
		t.Error("another home has the same secret")
	}
}

func TestFilesAsPeopleLeaveThem(t *testing.T) {
	for _, c := range []struct {
		text       string
		mode       os.FileMode
		owner      int
		wantsError string
	}{
		{text: "\ufeffcopied\r\n", mode: 0o600},
		{text: "copied", mode: 0o400},
		{text: " \n", mode: 0o600, wantsError: "is empty"},
		{text: "copied", mode: 0o644, wantsError: "chmod go="},
		{text: "copied", mode: 0o600, owner: 65534, wantsError: "another user"},
	} {
		newHome(t)
		_, path := mustDefault(t, false)
		if os.WriteFile(path, []byte(c.text), 0) != nil || os.Chmod(path, c.mode) != nil {
			t.Fatal("cannot change", path)
		}
		if c.owner != 0 && os.Chown(path, c.owner, c.owner) != nil {
			continue // it takes root
		}
		secret, _, err := Default(false)
		if c.wantsError == "" && secret != "copied" || c.wantsError != "" && (err == nil || !strings.Contains(err.Error(), c.wantsError)) {
			t.Errorf("%+v gave %q and %v", c, secret, err)
		}
	}
}

func TestOneHostNeedsNoHome(t *testing.T) {
	newHome(t)
	t.Setenv("HOME", "")
	_, path := mustDefault(t, true)
	if !strings.HasPrefix(path, os.TempDir()) || os.Chmod(filepath.Dir(path), 0o777) != nil {
		t.Errorf("the secret is in %s", path)
	}
	if _, _, err := Default(true); err == nil {
		t.Error("a folder that anybody can write to was used")
	}
	if _, _, err := Default(false); err == nil || !strings.Contains(err.Error(), "DDP_TOKEN") {
		t.Errorf("several hosts got %v", err)
	}
}
