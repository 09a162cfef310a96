//go:build unix

package launch

import (
	"io"
	"os"
	"testing"
	"time"
)

// On a busy machine the drain's deadline can pass before the reader has had its turn.
func TestOutputSurvivesAMissedDeadline(t *testing.T) {
	from, to, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer from.Close()
	defer to.Close() // it stays open, as if a process had carried it out of the job
	if _, err := to.WriteString("last words\n"); err != nil {
		t.Fatal(err)
	}
	_ = from.SetReadDeadline(time.Now())
	if got, err := io.ReadAll(drainer{from}); string(got) != "last words\n" {
		t.Errorf("got %q and %v", got, err)
	}
}
