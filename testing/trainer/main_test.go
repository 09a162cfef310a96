// Package trainer_test runs the built ddptrain and ddprun as a user would.
package trainer_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

const checkout = "../.."

var ddptrain, ddprun string

// small is a run of 48 steps on the digits, with a short last batch.
var small = []string{"train", "--width", "48", "--depth", "2", "--batch", "48", "--epochs", "3", "--threads", "1", "--json"}

func TestMain(m *testing.M) {
	folder, err := os.MkdirTemp("", "ddptrain")
	if err == nil {
		defer os.RemoveAll(folder)
		install := exec.Command("go", "build", "-o", folder, "./cmd/...")
		install.Dir, install.Stderr = checkout, os.Stderr
		err = install.Run()
	}
	if err != nil {
		panic(fmt.Sprint("building the programs: ", err))
	}
	ddptrain, ddprun = filepath.Join(folder, "ddptrain"), filepath.Join(folder, "ddprun")
	m.Run()
}

func long(t *testing.T) {
	if os.Getenv("LOCKSTEP_LONG_TESTS") != "1" {
		t.Skip("slow; set LOCKSTEP_LONG_TESTS=1")
	}
}

// process is a program that runs in an empty folder, and ends with its test.
type process struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr bytes.Buffer
}

// watchSources makes go test's cache notice a change to the programs, which
// this package does not import.
var watchSources = sync.OnceValue(func() error {
	return filepath.WalkDir(checkout, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" && entry.IsDir() {
			return filepath.SkipDir
		}
		return nil
	})
})

func command(t *testing.T, program string, args ...string) *process {
	if err := watchSources(); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	t.Cleanup(cancel)
	p := &process{Cmd: exec.CommandContext(ctx, program, args...), t: t}
	p.Dir, p.Stdout, p.Stderr, p.Env, p.WaitDelay = t.TempDir(), &p.stdout, &p.stderr, os.Environ(), 10*time.Second
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	if err := p.Start(); err != nil {
		p.t.Fatal(err)
	}
	return p
}

// expect runs the process to its end, and returns its standard output.
func (p *process) expect(status int) string {
	p.t.Helper()
	if p.Process == nil {
		p.start()
	}
	if err := p.Wait(); p.ProcessState.ExitCode() != status {
		p.t.Fatalf("%v: got %v, want status %d\n%s%s", p.Args, err, status, &p.stdout, &p.stderr)
	}
	return p.stdout.String()
}

// refuses expects the status, and the words once on standard error.
func (p *process) refuses(status int, words string) {
	p.t.Helper()
	if p.expect(status); strings.Count(p.stderr.String(), words) != 1 {
		p.t.Errorf("%v: want %q once, got:\n%s", p.Args, words, &p.stderr)
	}
}

func lastJSON[T any](t *testing.T, output string) (value T) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(output), "\n")
	if err := json.Unmarshal([]byte(lines[len(lines)-1]), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	return value
}

type result struct {
	World, Steps int
	Loss         float64
	TestLoss     float64 `json:"test_loss"`
	TestAccuracy float64 `json:"test_accuracy"`
	BaselineLoss float64 `json:"baseline_loss"`
	Hash         string  `json:"weights_sha256"`
	Sample       string
}

func with(args []string, more ...string) []string { return slices.Concat(args, more) }

func (p *process) result() result {
	p.t.Helper()
	r := lastJSON[result](p.t, p.expect(0))
	if len(r.Hash) != 64 || r.Steps == 0 {
		p.t.Fatalf("%v gives no result: %s", p.Args, &p.stdout)
	}
	return r
}

// train makes the small run with more flags.
func train(t *testing.T, flags ...string) result {
	t.Helper()
	return command(t, ddptrain, with(small, flags...)...).result()
}

func write(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func mustContain(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.3000s", part, text)
		}
	}
}
