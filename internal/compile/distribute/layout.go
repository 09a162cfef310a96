// Package distribute makes one rank's program part of a job: it lays gradients
// out in buckets, and adds their collectives, the checks, the clipping and the
// optimizer's update, replicated or sharded.
package distribute

import (
	"fmt"
	"iter"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// block is the elements that parameters, pieces and shards are aligned to. The
// gradient's norm is summed by blocks, so no layout changes its bits.
const block = 256

// Sharding says what each rank holds only a part of.
type Sharding uint8

// Each mode shards all that the one before it does.
const (
	ShardNone Sharding = iota
	ShardOptimizer
	ShardParams
)

// Member is a rank's place in a scope.
type Member struct{ Rank, Size int }

// Config holds the choices that shape a distributed program.
type Config struct {
	DType  prim.DType
	Scopes [program.ScopeCount]Member
	// Optimizer puts the update in the program, with Moments values for each weight.
	Optimizer bool
	Moments   int
	Sharding  Sharding
	// Resident weights live in Layout.Weights, not in the user's tensors.
	Resident bool
	// Wire is the type that gradients travel in.
	Wire prim.DType
	// LowRank is PowerSGD's rank, or zero.
	LowRank     int
	ClipNorm    float64
	CheckFinite bool
	Uneven      bool
	// Serial puts every collective after the backward pass.
	Serial bool
}

// Param is a trained parameter as this rank computes with it.
type Param struct {
	Name string
	Port *ir.Port
	// Ignored parameters are in no bucket. Divided ones are a partner's part of
	// a tensor-parallel weight.
	Ignored, Divided bool
	// Offset is its place in the flat order, set by NewLayout.
	Offset int
}

// Len returns the number of elements.
func (p *Param) Len() int { return p.Port.Buffer.Len }

// Scope returns the ranks that hold the same values of the parameter.
func (p *Param) Scope() program.Scope {
	if p.Divided {
		return program.Replicas
	}
	return program.World
}

// Bucket is the range of the flat order that one collective carries.
type Bucket struct {
	Name   string
	Lo, Hi int
	Scope  program.Scope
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
	Params  []*Param
	Buckets []*Bucket
	// Held counts the last buckets that start after the finite check's own small
	// collective. No update can begin before that has landed, so it goes ahead
	// of some that could not have been on the wire yet anyway.
	Held int

	// Gradients and Weights are in flat order, or under ShardParams hold this
	// rank's shards. Moments hold shards in either sharded mode.
	Gradients, Weights *program.Buffer
	MomentBuffers      []*program.Buffer
	// Packed holds gradients in the wire's type.
	Packed *program.Buffer
	// Verdict is 1, or the clipping factor, and then the gradient's norm. The
	// first is NaN after a step whose gradients were not finite.
	Verdict *program.Buffer
	// Flags is NaN wherever this rank's own gradient of Flagged was not finite.
	Flags   *program.Buffer
	Flagged []*Param
	// Share is this rank's weight in the mean of running statistics, and Factor
	// the multiplier of Rescale. The machine sets both.
	Share, Factor *program.Buffer
	LowRanks      []*LowRank

	local *Bucket // the ignored parameters, which no collective carries
	parts []flagged
}

// flagged is the part of a parameter that lies in one bucket, and its index in Flags.
type flagged struct {
	segment
	bucket *Bucket
	flag   int
}

// NewLayout gives each group of parameters a bucket, or several if it has more
// than piece elements. Groups are in the order that their gradients are sent.
func NewLayout(config Config, params []*Param, groups [][]*Param, piece int) *Layout {
	l := &Layout{Config: config, Params: params}
	end, shard := 0, 0
	place := func(group []*Param) {
		for _, p := range group {
			p.Offset = end
			end += prim.RoundUp(p.Len(), block)
		}
	}
	for _, group := range groups {
		scope, owner := group[0].Scope(), Member{0, 1}
		if l.Sharding != ShardNone {
			owner = l.Scopes[scope]
		}
		start, unit := end, block*owner.Size
		place(group)
		end = start + prim.RoundUp(end-start, unit)
		pieces := 1
		if piece > 0 {
			pieces = prim.CeilDiv(end-start, piece)
		}
		length := prim.RoundUp(prim.CeilDiv(end-start, pieces), unit)
		for lo := start; lo < end; lo += length {
			b := &Bucket{Name: fmt.Sprint("bucket ", len(l.Buckets)), Lo: lo, Hi: min(lo+length, end), Scope: scope, Params: group, Shard: shard}
			part := (b.Hi - b.Lo) / owner.Size
			b.OwnLo, b.OwnHi = lo+owner.Rank*part, lo+(owner.Rank+1)*part
			shard += part
			l.addBucket(b)
		}
	}
	l.local = &Bucket{Lo: end, OwnLo: end, Shard: shard}
	for _, p := range params {
		if p.Ignored {
			l.local.Params = append(l.local.Params, p)
		}
	}
	place(l.local.Params)
	l.local.Hi, l.local.OwnHi = end, end
	l.addBuffers(end, shard+end-l.local.Lo)
	return l
}

// addBucket narrows a bucket's Params to those in its range, and gives each a flag.
func (l *Layout) addBucket(b *Bucket) {
	var params []*Param
	for s := range b.segments(b.Lo, b.Hi) {
		params, l.parts = append(params, s.Param), append(l.parts, flagged{s, b, len(l.parts)})
	}
	if b.Params = params; len(params) > 0 {
		l.Buckets, l.Flagged = append(l.Buckets, b), append(l.Flagged, params...)
	}
}

func (l *Layout) addBuffers(whole, shard int) {
	if l.Sharding == ShardParams {
		whole = shard
	} else if l.Wire != l.DType {
		l.Packed = &program.Buffer{Name: "packed", DType: l.Wire, Len: whole, Class: program.State}
	}
	l.Gradients = l.state("gradients", whole)
	if l.Resident {
		l.Weights = l.state("weights", whole)
	}
	for i := range l.Moments {
		l.MomentBuffers = append(l.MomentBuffers, l.state(fmt.Sprint("moment", i), shard))
	}
	l.Verdict, l.Flags = l.state("verdict", 3), l.state("flags", len(l.Flagged)+1)
	l.Share, l.Factor = ir.NewPort("share", l.DType).Buffer, ir.NewPort("factor", l.DType).Buffer
	l.addLowRanks()
}

func (l *Layout) state(name string, length int) *program.Buffer {
	return &program.Buffer{Name: name, DType: l.DType, Len: length, Class: program.State}
}

// segment is Len elements of a parameter, from its element Start on.
type segment struct {
	*Param
	Start, Len int
}

func (s segment) flat() int { return s.Offset + s.Start }

// segments yields the parts of the bucket's parameters that lie in a flat range.
func (b *Bucket) segments(lo, hi int) iter.Seq[segment] {
	return func(yield func(segment) bool) {
		for _, p := range b.Params {
			from, to := max(lo, p.Offset), min(hi, p.Offset+p.Len())
			if from < to && !yield(segment{p, from - p.Offset, to - from}) {
				return
			}
		}
	}
}

// inShard converts a flat offset that this rank owns to one in sharded state.
func (b *Bucket) inShard(flat int) int { return b.Shard + flat - b.OwnLo }

// held returns n elements, from a flat offset that this rank owns, of
// Gradients or Weights.
func (l *Layout) held(buffer *program.Buffer, b *Bucket, flat, n int) program.Operand {
	if l.Sharding == ShardParams {
		flat = b.inShard(flat)
	}
	return program.Contiguous(buffer, flat, n)
}

// Run says that Len elements of a parameter, from Start on, lie at At in a buffer.
type Run struct{ Start, Len, At int }

// Runs returns, for each parameter, what this rank holds of it in one of the
// layout's buffers, and whether that is a shard.
func (l *Layout) Runs(buffer *program.Buffer) (runs map[*Param][]Run, sharded bool) {
	runs = map[*Param][]Run{}
	sharded = l.Sharding == ShardParams || l.Sharding == ShardOptimizer && buffer != l.Weights
	if !sharded {
		for _, p := range l.Params {
			runs[p] = []Run{{0, p.Len(), p.Offset}}
		}
		return runs, false
	}
	for _, b := range l.Buckets {
		for s := range b.segments(b.OwnLo, b.OwnHi) {
			runs[s.Param] = append(runs[s.Param], Run{s.Start, s.Len, b.inShard(s.flat())})
		}
	}
	return runs, true
}
