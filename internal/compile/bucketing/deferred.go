package bucketing

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// Deferred returns how many of the last buckets, which are given in the order
// that they are sent, should start after the finite check's own small collective.
//
// No update may begin before that collective has landed. Sent last, it would
// hold every update back until the link is idle. So it goes ahead of buckets that
// could not have been on the wire yet anyway, and earlier ones are updated while
// those travel.
func (b Backward) Deferred(sent []Gradient) int {
	return min(b.queuedAtEnd(sent), b.hidingUpdates(sent))
}

// queuedAtEnd counts the last buckets that will not have reached the link when
// the backward pass ends, even if that takes somewhat longer than measured.
func (b Backward) queuedAtEnd(sent []Gradient) int {
	const margin = 1.25
	free := 0.0
	for i, bucket := range sent {
		if bucket.Ready >= b.End || free >= margin*b.End {
			return len(sent) - i
		}
		free = max(free, bucket.Ready) + b.Links[bucket.Scope].Time(program.AllReduce, bucket.Bytes)
	}
	return 0
}

// hidingUpdates counts the last buckets that are on the wire for as long as all
// updates take. Deferring more gains nothing, and idles the link in a slow step.
func (b Backward) hidingUpdates(sent []Gradient) (count int) {
	left := 0.0
	for _, bucket := range sent {
		left += slowest * b.AfterPerByte * float64(bucket.Bytes)
	}
	for _, bucket := range slices.Backward(sent) {
		if left <= 0 {
			break
		}
		left, count = left-b.Links[bucket.Scope].Time(program.AllReduce, bucket.Bytes), count+1
	}
	return count
}
