//go:build mpi && cgo

package mpi

import (
	"runtime"
	"sync"
	"syscall"
	"testing"
)

func TestOneThreadInitialisesAndFinalises(t *testing.T) {
	threads := map[int]bool{}
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for range 100 {
				onMainThread(func() { threads[syscall.Gettid()] = true })
			}
		})
	}
	callers.Wait()
	if len(threads) != 1 {
		t.Errorf("the calls ran on %d threads", len(threads))
	}
}
