//go:build unix

package launch

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// The tests of cmd/ddprun cover signals, restarts and failures.

func TestPlainRankZeroGetsTheFileItself(t *testing.T) {
	defer goleak.VerifyNone(t)
	path := filepath.Join(t.TempDir(), "out")
	stdout, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	defer stdout.Close()
	var stderr bytes.Buffer
	script := `if [ -p /dev/fd/1 ]; then echo relayed >&2; else printf 'no line end'; fi`
	err = Run(t.Context(), Config{Command: []string{"sh", "-c", script}, Nproc: 2, Stdout: stdout, Stderr: &stderr, PlainRankZero: true})
	if written, _ := os.ReadFile(path); err != nil || string(written) != "no line end" || stderr.String() != "[rank 1] relayed\n" {
		t.Errorf("got %v, %q and %q", err, written, &stderr)
	}
}

func TestContextEndsTheRanks(t *testing.T) {
	defer goleak.VerifyNone(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := Run(ctx, Config{Command: []string{"sleep", "1000"}, Nproc: 2, MaxRestarts: 3}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
