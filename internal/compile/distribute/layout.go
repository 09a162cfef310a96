package distribute

import (
	"fmt"
	"iter"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// block is the elements that parameters, pieces and shards are aligned to. The
// gradient's norm is taken by blocks, so no layout changes its bits.
const block = 256

// Bucket is the range of the flat order that one collective carries.
type Bucket struct {
	Name string
	// Subgraph is the one whose gradients these are, by its place in forward order.
	Subgraph int
	Lo, Hi   int
	Scope    program.Scope
	// Params overlap the range.
	Params []*Param
	// OwnLo and OwnHi bound what this rank updates, and Shard is where that
	// lies in sharded state.
	OwnLo, OwnHi, Shard int
}

// Layout places parameters in one flat order, bucket after bucket, and holds
// the state that all of a machine's programs share.
type Layout struct {
	Config
	Params []*Param
	// Buckets are in the order that they are sent. Tables has one more for each
	// parameter that travels by rows.
	Buckets, Tables []*Bucket
	// Deferred counts the last Buckets that start after the finite check's own
	// small collective: see bucketing.Backward.Deferred.
	Deferred int

	// Gradients and Weights are in flat order, or under ShardParams hold this
	// rank's shards. MomentBuffers hold shards in either sharded mode.
	Gradients, Weights *program.Buffer
	MomentBuffers      []*program.Buffer
	// Packed holds gradients in the wire's type.
	Packed *program.Buffer
	// Verdict holds the numbers from VerdictScale on.
	Verdict *program.Buffer
	// Flags is NaN, after a step, wherever this rank's own gradient of Flagged was not usable.
	Flags   *program.Buffer
	Flagged []*Param
	// Weighting holds the numbers from WeightingShare on, which the machine sets.
	Weighting *program.Buffer
	LowRanks  []*LowRank

	subgraphs [][]*Param
	bucketsOf map[*Param][]*Bucket
	// flat has what the plain step works on: all of each buffer, in flat order. They
	// are the buffers above, unless a rewrite is to replace them.
	flat struct {
		gradients, weights, packed *program.Buffer
		moments                    []*program.Buffer
	}
	norms  *norms
	tables map[*Param]*table
}

// The elements of Layout.Verdict.
const (
	// VerdictScale is 1, or the clipping factor, or NaN after a step whose
	// gradients were not finite. Every update reads it, so a bad step changes no weight.
	VerdictScale = iota
	VerdictNorm
	verdictDivided // the scale of tensor-parallel weights
	verdictIgnored // the scale of ignored parameters
	verdictCount
)

// NewLayout gives the parameters of each subgraph a bucket for each scope, or
// several if they have more than piece elements. Subgraphs, and the parameters in
// each, are in forward order; gradients are laid out and sent in the reverse.
func NewLayout(config Config, params []*Param, subgraphs [][]*Param, piece int) *Layout {
	l := &Layout{Config: config, Params: params, subgraphs: subgraphs, bucketsOf: map[*Param][]*Bucket{}}
	var at cursor
	for i, subgraph := range slices.Backward(subgraphs) {
		for _, scope := range []program.Scope{program.Replicas, program.World} {
			dense := filter(subgraph, func(p *Param) bool { return p.Scope() == scope && !p.ByRows() })
			slices.Reverse(dense)
			l.Buckets = append(l.Buckets, l.cut(&at, dense, i, piece)...)
		}
	}
	for i, b := range l.Buckets {
		b.Name = fmt.Sprint("bucket ", i)
	}
	sent := at.flat
	l.addTables(&at, true)
	for _, p := range filter(params, func(p *Param) bool { return p.Ignored }) {
		at.place(p)
		at.shard = at.flat // ignored parameters are never sharded
	}
	withGradients := at.flat
	l.addTables(&at, false)
	l.addBuffers(sent, withGradients, at)
	return l
}

// cursor is the end of what has been laid out, in flat order and in sharded state.
type cursor struct{ flat, shard int }

func (c *cursor) place(p *Param) {
	p.Offset = c.flat
	c.flat += prim.RoundUp(p.Len(), block)
}

// cut places parameters of one scope, and returns their buckets.
func (l *Layout) cut(at *cursor, params []*Param, subgraph, piece int) (buckets []*Bucket) {
	if len(params) == 0 {
		return nil
	}
	scope, owner := params[0].Scope(), Member{0, 1}
	if l.Sharding != ShardNone {
		owner = l.Scopes[l.owners(scope)]
	}
	start, unit := at.flat, block*l.shardMultiple(scope)
	for _, p := range params {
		at.place(p)
	}
	total := prim.RoundUp(at.flat-start, unit)
	at.flat = start + total
	length := total
	if piece > 0 {
		length = prim.RoundUp(prim.CeilDiv(total, prim.CeilDiv(total, piece)), unit)
	}
	for lo := start; lo < at.flat; lo += length {
		b := &Bucket{Subgraph: subgraph, Lo: lo, Hi: min(lo+length, at.flat), Scope: scope, Shard: at.shard}
		part := (b.Hi - b.Lo) / owner.Size
		b.OwnLo, b.OwnHi = lo+owner.Rank*part, lo+(owner.Rank+1)*part
		at.shard += part
		for s := range segments(params, b.Lo, b.Hi) {
			b.Params, l.bucketsOf[s.Param] = append(b.Params, s.Param), append(l.bucketsOf[s.Param], b)
		}
		buckets = append(buckets, b)
	}
	return buckets
}

// addTables places those parameters that travel by rows which have a dense gradient, or those which have none.
func (l *Layout) addTables(at *cursor, withGradient bool) {
	for i, subgraph := range slices.Backward(l.subgraphs) {
		for _, p := range filter(subgraph, func(p *Param) bool { return p.ByRows() && p.HasGradient() == withGradient }) {
			b := l.cut(at, []*Param{p}, i, 0)[0]
			b.Name, l.Tables = "rows of "+p.Name, append(l.Tables, b)
		}
	}
}

func (l *Layout) addBuffers(sent, withGradients int, end cursor) {
	flat := &l.flat
	flat.gradients = l.state("gradients", max(block, withGradients))
	if l.Resident {
		flat.weights = l.state("weights", end.flat)
	}
	if l.Wire != l.DType {
		flat.packed = &program.Buffer{Name: "packed", DType: l.Wire, Len: sent, Class: program.State}
	}
	for i := range l.Moments {
		flat.moments = append(flat.moments, l.state(fmt.Sprint("moment", i), end.flat))
	}
	l.Gradients, l.Weights, l.Packed, l.MomentBuffers = flat.gradients, flat.weights, flat.packed, slices.Clone(flat.moments)
	if l.Sharding >= ShardOptimizer {
		for i, moment := range flat.moments {
			l.MomentBuffers[i] = l.state(moment.Name, end.shard)
		}
	}
	if l.Sharding == ShardParams {
		l.Gradients, l.Weights, l.Packed = l.state("gradients", end.shard), l.state("weights", end.shard), nil
	}

	for _, b := range l.allBuckets() {
		l.Flagged = append(l.Flagged, b.Params...)
	}
	l.Flagged = append(l.Flagged, filter(l.Params, func(p *Param) bool { return p.Ignored })...)
	l.Verdict, l.Flags = l.state("verdict", verdictCount), l.state("flags", len(l.Flagged))
	l.Weighting = ir.NewPort("weighting", l.DType, WeightingCount).Buffer
	l.norms, l.tables = l.newNorms(), l.newTables()
	l.addLowRanks()
}

func (l *Layout) allBuckets() []*Bucket { return slices.Concat(l.Buckets, l.Tables) }

func (l *Layout) state(name string, length int) *program.Buffer {
	return &program.Buffer{Name: name, DType: l.DType, Len: length, Class: program.State}
}

func filter(params []*Param, keep func(*Param) bool) []*Param {
	return slices.DeleteFunc(slices.Clone(params), func(p *Param) bool { return !keep(p) })
}

// segment is Len elements of a parameter, from its element Start on.
type segment struct {
	*Param
	Start, Len int
}

func (s segment) flat() int { return s.Offset + s.Start }

// segments yields the parts of the parameters that lie in a flat range.
func segments(params []*Param, lo, hi int) iter.Seq[segment] {
	return func(yield func(segment) bool) {
		for _, p := range params {
			from, to := max(lo, p.Offset), min(hi, p.Offset+p.Len())
			if from < to && !yield(segment{p, from - p.Offset, to - from}) {
				return
			}
		}
	}
}

// inShard converts a flat offset that this rank owns to one in sharded state.
func (b *Bucket) inShard(flat int) int { return b.Shard + flat - b.OwnLo }
