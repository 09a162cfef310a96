//go:build amd64 || arm64

package shm

import (
	"bytes"
	"os"
	"runtime"
	"runtime/debug"
	"testing"
	"time"
	"weak"
)

const testSize = 3 << 20

// newShared returns a buffer, and a peer's view of it that is full of ones.
func newShared(t *testing.T) (*Buffer, []byte) {
	buffer, file, err := NewBuffer(testSize)
	if err != nil {
		t.Skip("this system has no shared memory: ", err)
	}
	defer file.Close()
	view, err := mapFile(file)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { Unmap(view) })
	copy(view, bytes.Repeat([]byte{1}, testSize))
	return buffer, view
}

// churn has the runtime free, return and reuse pages. What it hands out must be zero.
func churn(t *testing.T) {
	for range 4 {
		debug.FreeOSMemory()
		for _, size := range []int{os.Getpagesize(), testSize / 2, testSize, 2 * testSize} {
			fresh := make([]byte, size)
			if bytes.Count(fresh, []byte{0}) != size {
				t.Fatalf("%d new bytes are not zero", size)
			}
			copy(fresh, bytes.Repeat([]byte{9}, size))
		}
	}
}

func expectAll(t *testing.T, what string, memory []byte, want byte) {
	t.Helper()
	if bytes.Count(memory, []byte{want}) != testSize {
		t.Fatalf("%s is not all %d", what, want)
	}
}

func TestBufferUnderTheCollector(t *testing.T) {
	buffer, view := newShared(t)
	churn(t)
	expectAll(t, "the shared buffer", buffer.Bytes(), 1)

	kept, alive := buffer.Bytes(), weak.Make(&buffer.Bytes()[0])
	buffer.Release()
	copy(view, bytes.Repeat([]byte{2}, testSize))
	churn(t)
	expectAll(t, "the released buffer", kept, 1)

	for deadline := time.Now().Add(time.Minute); alive.Value() != nil; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatal("the released buffer is never freed")
		}
	}
	churn(t)
	expectAll(t, "the peer's view", view, 2)
}

func TestDroppedBufferIsNotReusedWhileShared(t *testing.T) {
	_, view := newShared(t)
	churn(t)
	expectAll(t, "the peer's view", view, 1)
}
