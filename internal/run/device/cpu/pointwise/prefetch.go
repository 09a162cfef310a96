package pointwise

import "slices"

// fetchDistance is how many bytes ahead of its tile an uncached operand is fetched.
const fetchDistance = 2 * uncachedTileBytes

// isStream reports whether every tile has new elements of an operand, with no gaps.
func (c *compiler) isStream(operand int) bool {
	k, v := c.kernel, c.operand(operand)
	gapless := v.colStep == c.space.size && (k.rows.tile == 1 || v.rowStep == k.cols.tile*c.space.size)
	return gapless && len(k.loops) > 0 && k.depth(operand) == c.innermost()
}

// prefetchHint picks another operand whose next tile a slow step can fetch while
// it computes. When none is left it returns cached.
func (c *compiler) prefetchHint(cached place) place {
	k := c.kernel
	for i := range k.operands {
		// Outputs come first, since writing to uncached memory stalls longest.
		operand := (c.inputs + i) % k.operands
		if c.isStream(operand) && len(k.prefetched) < maxPrefetched && !slices.Contains(k.prefetched, uint8(operand)) {
			k.prefetched = append(k.prefetched, uint8(operand))
			return place{rowStep: c.operand(operand).rowStep, base: uint8(aheadBase + len(k.prefetched) - 1)}
		}
	}
	return cached
}

// fetchAhead spreads the prefetching of the operands over a tile's steps. Left
// alone, each step would read one operand while the others' streams stood still.
func (c *compiler) fetchAhead() {
	k := c.kernel
	var streams []uint8
	for operand := range k.operands {
		if c.isStream(operand) && k.strides[c.innermost()*k.operands+operand] == k.tileBytes() {
			streams = append(streams, uint8(operand))
		}
	}
	var inner []*step
	for i := range c.steps {
		if int(c.steps[i].depth) == c.innermost() {
			inner = append(inner, &c.steps[i])
		}
	}
	for i, operand := range streams {
		s := inner[i*len(inner)/len(streams)]
		s.fetches = append(s.fetches, operand)
	}
}
