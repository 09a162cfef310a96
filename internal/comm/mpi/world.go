//go:build mpi && cgo

package mpi

/*
#cgo pkg-config: mpi
#include <mpi.h>
#include <stdlib.h>

static MPI_Comm everyone;
static int initialised_here;

enum { OPENED, FINALISED, NO_THREADS, REFUSED };

static int open_world(void) {
	int done, level;
	MPI_Finalized(&done);
	if (done) return FINALISED;
	MPI_Initialized(&done);
	if (done) {
		MPI_Query_thread(&level);
	} else {
		if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level)) return REFUSED;
		initialised_here = 1;
	}
	if (level < MPI_THREAD_SERIALIZED) return NO_THREADS;
	if (MPI_Comm_dup(MPI_COMM_WORLD, &everyone)) return REFUSED;
	return MPI_Comm_set_errhandler(everyone, MPI_ERRORS_RETURN) ? REFUSED : OPENED;
}

static void close_world(void) { if (initialised_here) MPI_Finalize(); }
static int own_rank(void) { int n; MPI_Comm_rank(everyone, &n); return n; }
static int world_size(void) { int n; MPI_Comm_size(everyone, &n); return n; }

static int post(int sending, void *buf, int size, int peer, int tag, MPI_Request *request) {
	if (sending) return MPI_Isend(buf, size, MPI_BYTE, peer, tag, everyone, request);
	return MPI_Irecv(buf, size, MPI_BYTE, peer, tag, everyone, request);
}

enum { PENDING = -1, FAILED = -2 };

// test returns the bytes that a finished receive holds, or 0 for a finished send.
static int test(int sending, MPI_Request *request) {
	int done, size = 0;
	MPI_Status status;
	if (MPI_Test(request, &done, &status)) return FAILED;
	if (!done) return PENDING;
	if (!sending) MPI_Get_count(&status, MPI_BYTE, &size);
	return size;
}

// abandon reports whether MPI has let go of the request's buffer.
static int abandon(int sending, MPI_Request *request) {
	if (*request == MPI_REQUEST_NULL) return 1;
	if (!sending) MPI_Cancel(request);
	if (test(1, request) != PENDING) return 1;
	MPI_Request_free(request);
	return 0;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"
	"unsafe"
)

// Built reports whether this build has MPI.
const Built = true

const (
	// tags is the number of tags that every MPI must offer.
	tags = 32768
	// finalizeTimeout bounds MPI_Finalize after a failure, when some rank may never call it.
	finalizeTimeout = 2 * time.Second
)

// library serialises the calls into MPI.
var library struct {
	sync.Mutex
	worlds  int
	lastTag int
	taken   [tags]bool
}

// mainThread takes the calls that must come from the thread that initialised
// MPI. The standard demands that of MPI_Finalize, and goroutines change threads.
var mainThread = sync.OnceValue(func() chan<- func() {
	calls := make(chan func())
	go func() {
		runtime.LockOSThread()
		for call := range calls {
			call()
		}
	}()
	return calls
})

func onMainThread(call func()) {
	done := make(chan struct{})
	mainThread() <- func() {
		defer close(done)
		call()
	}
	<-done
}

// World is one group's hold on the library.
type World struct{}

// Open initialises MPI, unless it is, and checks that it numbers the ranks as the environment does.
func Open(rank, size int) (*World, error) {
	library.Lock()
	defer library.Unlock()
	if library.worlds == 0 {
		var outcome C.int
		onMainThread(func() { outcome = C.open_world() })
		switch outcome {
		case C.FINALISED:
			return nil, errors.New("MPI cannot start again once its last group is closed; keep one open")
		case C.NO_THREADS:
			return nil, errors.New("this MPI library does not offer MPI_THREAD_SERIALIZED")
		case C.REFUSED:
			return nil, errors.New("MPI failed to initialise")
		}
	}
	library.worlds++
	if int(C.own_rank()) != rank || int(C.world_size()) != size {
		return &World{}, fmt.Errorf("MPI calls it rank %d of %d, not %d of %d; start the job with mpirun", C.own_rank(), C.world_size(), rank, size)
	}
	return &World{}, nil
}

// Close finalises MPI if this is its last group, which waits for the other ranks.
func (*World) Close(healthy bool) {
	library.Lock()
	if library.worlds--; library.worlds > 0 {
		library.Unlock()
		return
	}
	finalized := make(chan struct{})
	go func() {
		defer close(finalized)
		defer library.Unlock()
		onMainThread(func() { C.close_world() })
	}()
	var timeout <-chan time.Time
	if !healthy {
		timeout = time.After(finalizeTimeout)
	}
	select {
	case <-finalized:
	case <-timeout:
	}
}

// takeTag returns a tag on which this process receives nothing else.
func takeTag() (int, error) {
	library.Lock()
	defer library.Unlock()
	for range tags {
		library.lastTag = (library.lastTag + 1) % tags
		if !library.taken[library.lastTag] {
			library.taken[library.lastTag] = true
			return library.lastTag, nil
		}
	}
	return 0, errors.New("too many groups are open for MPI's tags")
}

func returnTag(tag int) {
	library.Lock()
	defer library.Unlock()
	library.taken[tag] = false
}

// messageRing is a ring of messages in flight, in one direction. MPI keeps
// pointers to buffers and requests, so they are C's memory.
type messageRing struct {
	sending, peer, tag C.int
	memory             []byte
	requests           []C.MPI_Request
	sizes              []int
	oldest, inFlight   int
}

// messageSize is just under the size from which Open MPI's TCP transport waits for the receiver's consent.
const messageSize = 63 << 10

var errTransfer = errors.New("MPI reported a failed transfer")

func newMessageRing(sending bool, peer, tag, depth int) *messageRing {
	c := &messageRing{peer: C.int(peer), tag: C.int(tag), sizes: make([]int, depth)}
	if sending {
		c.sending = 1
	}
	c.memory = unsafe.Slice((*byte)(C.malloc(C.size_t(depth*messageSize))), depth*messageSize)
	c.requests = unsafe.Slice((*C.MPI_Request)(C.malloc(C.size_t(depth)*C.sizeof_MPI_Request)), depth)
	return c
}

func (c *messageRing) slot(age int) int { return (c.oldest + age) % len(c.sizes) }

func (c *messageRing) buffer(slot int) []byte { return c.memory[slot*messageSize:][:messageSize] }

// vacant returns the buffer of the next message, or nil if all are in flight.
func (c *messageRing) vacant() []byte {
	if c.inFlight == len(c.sizes) {
		return nil
	}
	return c.buffer(c.slot(c.inFlight))
}

// post starts the transfer of the first size bytes of the vacant buffer.
func (c *messageRing) post(size int) error {
	slot := c.slot(c.inFlight)
	library.Lock()
	defer library.Unlock()
	if C.post(c.sending, unsafe.Pointer(&c.memory[slot*messageSize]), C.int(size), c.peer, c.tag, &c.requests[slot]) != 0 {
		return errTransfer
	}
	c.sizes[slot] = size
	c.inFlight++
	return nil
}

// take returns the oldest message if its transfer has finished. It is valid until the next post.
func (c *messageRing) take() ([]byte, error) {
	if c.inFlight == 0 {
		return nil, nil
	}
	slot := c.oldest
	library.Lock()
	defer library.Unlock()
	size := int(C.test(c.sending, &c.requests[slot]))
	switch {
	case size == C.PENDING:
		return nil, nil
	case size == C.FAILED:
		return nil, errTransfer
	case c.sending != 0:
		size = c.sizes[slot]
	}
	c.oldest, c.inFlight = c.slot(1), c.inFlight-1
	return c.buffer(slot)[:size], nil
}

// close frees the buffers, unless a broken transfer may still use them.
func (c *messageRing) close() {
	library.Lock()
	defer library.Unlock()
	idle := true
	for age := range c.inFlight {
		idle = C.abandon(c.sending, &c.requests[c.slot(age)]) != 0 && idle
	}
	if idle {
		C.free(unsafe.Pointer(&c.memory[0]))
	}
	C.free(unsafe.Pointer(&c.requests[0]))
}
