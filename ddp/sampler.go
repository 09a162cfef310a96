package ddp

import (
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/internal/engine/dealing"
	"github.com/lockstep/lockstep/internal/prim"
)

// Sampler deals the indices of a data set to ranks. All ranks derive one order
// from the seed and the epoch, and rank r of W takes positions r, r+W, r+2W...
// By default every sample is dealt exactly once per epoch, so the last batch
// may be short, or empty on some ranks. A seed gives the same order in every
// release, on every platform.
type Sampler struct {
	samplerSettings
	rank, world int
	at          SamplerPosition

	order      []int // of all samples; nil until needed
	orderEpoch int
	dealt      []int // the latest batch
}

// SamplerPosition is how far the ranks together have come. It is the same on
// all of them, and holds for any world size and batch size.
type SamplerPosition struct {
	Seed    uint64
	Samples int // in the data set
	Epoch   int // of the next batch, counted from 0
	Offset  int // samples of that epoch already dealt
}

type samplerSettings struct {
	batch              int
	pad, drop, inOrder bool
}

// SamplerOption configures NewSampler.
type SamplerOption func(*samplerSettings)

// WithBatchSize sets how many samples Next deals to each rank. The default is 1.
func WithBatchSize(samples int) SamplerOption {
	return func(s *samplerSettings) { s.batch = samples }
}

// WithPaddedTail fills every rank's last batch by going round the epoch's order
// again. The repeated samples bias a metric, so do not evaluate with it.
func WithPaddedTail() SamplerOption { return func(s *samplerSettings) { s.pad = true } }

// WithDroppedTail ends an epoch when too few samples are left to give every
// rank a full batch.
func WithDroppedTail() SamplerOption { return func(s *samplerSettings) { s.drop = true } }

// WithoutShuffle deals the samples in the order 0, 1, 2...
func WithoutShuffle() SamplerOption { return func(s *samplerSettings) { s.inOrder = true } }

// NewSampler returns one rank's sampler over the indices 0 to samples-1. All
// ranks must pass the same seed and options; a machine of those ranks stops with
// an error if their seeds differ.
func NewSampler(samples, rank, world int, seed uint64, opts ...SamplerOption) (*Sampler, error) {
	s := &Sampler{samplerSettings: samplerSettings{batch: 1}, rank: rank, world: world, at: SamplerPosition{Seed: seed, Samples: samples}}
	for _, opt := range opts {
		opt(&s.samplerSettings)
	}
	switch {
	case samples < 1:
		return nil, fmt.Errorf("sampler: the data set has %d samples; it needs at least one", samples)
	case world < 1:
		return nil, fmt.Errorf("sampler: world size %d; it must be at least 1", world)
	case rank < 0 || rank >= world:
		return nil, fmt.Errorf("sampler: rank %d is outside a world of %d", rank, world)
	case s.batch < 1 || s.batch > math.MaxInt32/world:
		return nil, fmt.Errorf("sampler: batch size %d; it must be from 1 to %d", s.batch, math.MaxInt32/world)
	case s.pad && s.drop:
		return nil, errors.New("sampler: WithPaddedTail and WithDroppedTail contradict each other; pass one")
	case s.drop && samples < s.perStep():
		return nil, fmt.Errorf("sampler: WithDroppedTail would drop all %d samples, since a step takes %d; use a smaller batch", samples, s.perStep())
	}
	return s, nil
}

// Steps returns the number of batches in a whole epoch, which all ranks share.
func (s *Sampler) Steps() int { return s.stepsFrom(0) }

// Epoch returns all of this rank's indices for an epoch. It leaves the
// position alone.
func (s *Sampler) Epoch(epoch int) []int {
	return s.deal(nil, epoch, 0, s.Steps()*s.batch)
}

// Next returns this rank's next batch, which is valid until the next call.
// After an epoch's last batch the position is the start of the next epoch.
func (s *Sampler) Next() []int {
	s.dealt = s.deal(s.dealt[:0], s.at.Epoch, s.at.Offset, s.batch)
	s.at.Offset += s.perStep()
	s.leaveSpentEpoch()
	return s.dealt
}

// Position returns where the next batch starts.
func (s *Sampler) Position() SamplerPosition { return s.at }

// Seek goes to a position, and takes its seed. The data set may have another
// size only if the position is the start of an epoch.
func (s *Sampler) Seek(to SamplerPosition) error {
	switch {
	case to.Offset != 0 && to.Samples != s.at.Samples:
		return fmt.Errorf("sampler: the position is inside an epoch of %d samples, but this data set has %d", to.Samples, s.at.Samples)
	case to.Epoch < 0 || to.Offset < 0 || to.Offset >= s.at.Samples:
		return fmt.Errorf("sampler: there is no offset %d in epoch %d of %d samples", to.Offset, to.Epoch, s.at.Samples)
	}
	to.Samples = s.at.Samples
	s.at, s.order = to, nil
	s.leaveSpentEpoch()
	return nil
}

func (s *Sampler) perStep() int { return s.batch * s.world }

func (s *Sampler) stepsFrom(offset int) int {
	left := max(s.at.Samples-offset, 0)
	if !s.drop {
		left = prim.RoundUp(left, s.perStep())
	}
	return left / s.perStep()
}

func (s *Sampler) leaveSpentEpoch() {
	if s.stepsFrom(s.at.Offset) == 0 {
		s.at.Epoch++
		s.at.Offset = 0
	}
}

// deal appends up to count of this rank's indices, from an offset on.
func (s *Sampler) deal(indices []int, epoch, offset, count int) []int {
	if !s.inOrder && s.world > 1 {
		dealing.Note(dealing.Shuffle{Rank: s.rank, World: s.world, Samples: s.at.Samples, Seed: s.at.Seed})
	}
	order := s.orderOf(epoch)
	for i := range count {
		position := offset + s.rank + i*s.world
		if position >= len(order) && !s.pad {
			break
		}
		indices = append(indices, order[position%len(order)])
	}
	return indices
}

// orderOf shuffles by Fisher and Yates's method with our own generator, since
// math/rand does not promise that its shuffle stays the same.
func (s *Sampler) orderOf(epoch int) []int {
	switch {
	case s.order == nil:
		s.order = make([]int, s.at.Samples)
	case s.orderEpoch == epoch:
		return s.order
	}
	s.orderEpoch = epoch
	key := prim.Bits(s.at.Seed, uint64(epoch))
	for i := range s.order {
		j := uint64(i)
		if !s.inOrder {
			j, _ = bits.Mul64(prim.Bits(key, j), j+1)
		}
		s.order[i] = s.order[j]
		s.order[j] = i
	}
	return s.order
}
