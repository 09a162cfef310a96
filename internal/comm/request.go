package comm

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/prim"
)

// Kind names a collective.
type Kind = route.Kind

// The collectives. All work in place on Request.Data.
const (
	AllReduce     = route.AllReduce
	Broadcast     = route.Broadcast
	AllGather     = route.AllGather
	ReduceScatter = route.ReduceScatter
	Barrier       = route.Barrier
)

// Op names a reduction.
type Op uint8

// The reductions. Mean is the sum in rank order times 1/W, for floating-point elements only.
const (
	Sum Op = iota
	Mean
	Max
	Min
)

// Elem names an element type.
type Elem uint8

// The element types. The 16-bit ones are reduced in float32 and rounded once.
const (
	Float32 Elem = iota
	Float64
	Float16
	BFloat16
	Int32
	Int64
	Uint8
)

var (
	opNames   = []string{"sum", "mean", "max", "min"}
	elemNames = []string{"float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8"}
	elemTypes = []prim.DType{prim.Float32, prim.Float64, prim.Float16, prim.BFloat16, prim.Int32, prim.Int64, prim.Byte}
)

func nameOf(names []string, index uint8) string {
	if int(index) < len(names) {
		return names[index]
	}
	return fmt.Sprintf("unknown(%d)", index)
}

func (o Op) String() string   { return nameOf(opNames, uint8(o)) }
func (e Elem) String() string { return nameOf(elemNames, uint8(e)) }

// Size returns the bytes in one element.
func (e Elem) Size() int { return e.DType().Size() }

// DType returns the same type as devices name it.
func (e Elem) DType() prim.DType { return elemTypes[e] }

// ElemOf is the reverse of DType.
func ElemOf(dtype prim.DType) Elem { return Elem(slices.Index(elemTypes, dtype)) }

// Request is one collective. It may be started again once Wait has returned.
// Between the two, neither it nor its memory may be touched, except by a
// request started later: those that overlap run one after the other.
type Request struct {
	Kind Kind
	Op   Op // for AllReduce and ReduceScatter
	Elem Elem
	Root int // for Broadcast
	// Data is the whole array. In AllGather and ReduceScatter a rank's own elements are given by Part.
	Data []byte
	// Own, if not nil, holds this rank's part apart from Data: the input of an
	// AllGather, or the result of a ReduceScatter, which then leaves Data as it was.
	Own []byte
	// Label names the request in error messages.
	Label string
	// Began is when the request became the oldest one unfinished, and Ended when it finished.
	Began, Ended time.Time

	machine  uint32
	pending  atomic.Bool
	err      error
	finished chan struct{} // nudges a sleeping waiter; pending has the truth
	next     *Request
	// announces is the request whose header this barrier carries, for a carrierQueue.
	announces *Request
}

// Done reports whether Wait would return at once.
func (r *Request) Done() bool { return !r.pending.Load() }

// Part returns the elements, out of n, that belong to rank. Parts differ by one element at most.
func Part(n, rank, world int) (lo, hi int) { return route.Part(n, rank, world) }

func address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

func overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 && address(a) < address(b)+uintptr(len(b)) && address(b) < address(a)+uintptr(len(a))
}

func (r *Request) overlaps(other *Request) bool {
	return overlap(r.Data, other.Data) || overlap(r.Data, other.Own) ||
		overlap(r.Own, other.Data) || overlap(r.Own, other.Own)
}

// call is what decides the algorithm.
func (r *Request) call() route.Call {
	call := route.Call{Kind: r.Kind, Bytes: len(r.Data), ElemSize: r.Elem.Size()}
	if r.Kind == Broadcast {
		call.Root = r.Root
	}
	return call
}

// part returns rank's part of Data in an AllGather or a ReduceScatter.
func (r *Request) part(rank, world int) []byte {
	lo, hi := r.call().Parts(rank, rank+1, world)
	return r.Data[lo:hi]
}

// placeOwn puts the input of an AllGather where it belongs in Data.
func (r *Request) placeOwn(rank, world int) {
	if r.Kind == AllGather && r.Own != nil {
		copy(r.part(rank, world), r.Own)
	}
}

func (r *Request) validate(rank, world int) error {
	switch {
	case r.Kind > Barrier:
		return fmt.Errorf("there is no collective number %d", r.Kind)
	case r.Elem > Uint8:
		return fmt.Errorf("%v: there is no element type number %d", r.Kind, r.Elem)
	case len(r.Data)%r.Elem.Size() != 0:
		return fmt.Errorf("%v: %d bytes are not a whole number of %v elements", r.Kind, len(r.Data), r.Elem)
	case r.Kind == Barrier && len(r.Data) > 0:
		return fmt.Errorf("a barrier carries no data, but has %d bytes", len(r.Data))
	case r.Kind.Reduces() && r.Op > Min:
		return fmt.Errorf("%v: there is no reduction number %d; use Sum, Mean, Max or Min", r.Kind, r.Op)
	case r.Kind.Reduces() && r.Op == Mean && r.Elem >= Int32:
		return fmt.Errorf("%v: the mean of %v elements would be rounded; use Sum and divide", r.Kind, r.Elem)
	case r.Kind == Broadcast && (r.Root < 0 || r.Root >= world):
		return fmt.Errorf("broadcast: root %d is not one of the ranks 0 to %d", r.Root, world-1)
	case r.Own == nil:
		return nil
	}
	part := r.part(rank, world)
	if r.Kind != ReduceScatter && r.Kind != AllGather || len(r.Own) != len(part) {
		return fmt.Errorf("%v: %d bytes are not this rank's part", r.Kind, len(r.Own))
	}
	if r.Kind == ReduceScatter && overlap(r.Own, r.Data) && address(r.Own) != address(part) {
		return fmt.Errorf("%v: the destination overlaps the source, and is not this rank's own part of it", r.Kind)
	}
	return nil
}

// finish hands the request back to its owner, who may reuse it at once.
func (r *Request) finish(now time.Time, err error) {
	finished := r.finished
	r.Ended, r.err, r.next = now, err, nil
	r.pending.Store(false)
	nudge(finished)
}

func nudge(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
