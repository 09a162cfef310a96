// Package buckets cuts a sequence of operations into buckets by the bytes of
// the parameters that each one reads, by the rule of PyTorch's DDPOptimizer.
package buckets

import (
	"fmt"
	"slices"
)

const (
	defaultCap      = 25 << 20
	defaultFirstCap = 1 << 20
)

// Options holds the sizes, in bytes, at which a bucket is full.
type Options struct {
	// Cap is 25 MiB when zero.
	Cap int64
	// FirstCap governs the bucket nearest the output, whose gradients are ready
	// first. When zero it is 1 MiB, or Cap if that is less.
	FirstCap int64
}

// Bucket holds the operations from Start up to, but not including, End.
type Bucket struct {
	Start, End int
	Bytes      int64
}

// Assign takes each operation's parameter bytes, in forward order, and returns
// buckets in forward order. It fills them from the last operation backwards; a
// bucket closes once it has reached its cap, so it may overshoot. Leading
// operations that hold no bytes join the bucket after them.
func Assign(sizes []int64, opts Options) ([]Bucket, error) {
	opts, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	var closed []Bucket
	open, limit := Bucket{Start: len(sizes), End: len(sizes)}, opts.FirstCap
	for i, size := range slices.Backward(sizes) {
		if size < 0 {
			return nil, fmt.Errorf("operation %d has a negative size, %d", i, size)
		}
		if open.Bytes >= limit {
			closed = append(closed, open)
			open, limit = Bucket{End: i + 1}, opts.Cap
		}
		open.Start = i
		open.Bytes += size
	}
	if len(closed) > 0 && open.Bytes == 0 {
		closed[len(closed)-1].Start = 0
	} else {
		closed = append(closed, open)
	}
	slices.Reverse(closed)
	return closed, nil
}

func (o Options) withDefaults() (Options, error) {
	if o.Cap < 0 {
		return o, fmt.Errorf("the bucket cap is negative: %d bytes", o.Cap)
	}
	if o.FirstCap < 0 {
		return o, fmt.Errorf("the first bucket's cap is negative: %d bytes", o.FirstCap)
	}
	if o.Cap == 0 {
		o.Cap = defaultCap
	}
	if o.FirstCap == 0 {
		o.FirstCap = min(defaultFirstCap, o.Cap)
	}
	if o.FirstCap > o.Cap {
		return o, fmt.Errorf("the first bucket's cap, %d bytes, is above the bucket cap, %d bytes", o.FirstCap, o.Cap)
	}
	return o, nil
}
