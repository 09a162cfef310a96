package prim

// Attention holds the settings of scaled dot-product attention. A query that
// sees no key, since each is in its future or has a mask of -Inf, gives zeros.
type Attention struct {
	// Scale multiplies the scores, before the masks are added.
	Scale float64
	// Masks is the number of additive masks.
	Masks int
	// Gated makes the first of the masks multiply the scores instead. There is
	// at least one more.
	Gated bool
	// Causal lets query t see only the keys up to t plus an offset.
	Causal bool
	// Dropout is the rate, below 1, at which weights are dropped. One is kept,
	// and divided by 1-Dropout, if its uniform draw is less than 1-Dropout.
	Dropout float64
}
