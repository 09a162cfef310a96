package lower

import (
	"fmt"
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// Recompute makes the backward pass compute the activations of marked blocks
// again, with the same bits. If the temporaries still take more than limit
// bytes, it adds the cheapest blocks that it finds which bring them under. A
// limit of 0 is none.
func Recompute(p program.Program, limit int) (program.Program, error) {
	if limit == 0 && !slices.ContainsFunc(p, func(in *program.Instr) bool { return in.Block != 0 }) {
		return p, nil
	}
	u := usageOf(p)
	marked := u.repeat(u.blocks(nil))
	least := arenaBytes(marked)
	if limit == 0 || least <= limit {
		return marked, nil
	}
	var best program.Program
	saved, crossing := u.weights()
	for segments := 2; segments <= min(u.forward, maxSegments); segments += (segments + 2) / 3 {
		ends := cutForward(saved, crossing, segments)
		// The earliest activations live longest, and the last are needed at once.
		count := sort.Search(len(ends), func(i int) bool {
			bytes := arenaBytes(u.repeat(u.blocks(ends[:i+1])))
			least = min(least, bytes)
			return bytes <= limit
		})
		if count == len(ends) {
			continue
		}
		candidate := u.repeat(u.blocks(ends[:count+1]))
		if best == nil || seconds(candidate) < seconds(best) {
			best = candidate
		}
	}
	if best == nil {
		return nil, fmt.Errorf("a step's activations need %d bytes even when they are recomputed, but the limit is %d; "+
			"raise it, or use a smaller batch and accumulate gradients", least, limit)
	}
	return best, nil
}

// maxSegments bounds the search. Memory is least near the root of the number of layers.
const maxSegments = 128

func arenaBytes(p program.Program) int {
	_, size := arena.Place(p)
	return size
}

func seconds(p program.Program) float64 {
	total := 0.0
	for _, in := range p {
		total += cost.Estimate(in)
	}
	return total
}

// blocks numbers the forward instructions: those before the last end by their
// segment, and the rest by their mark.
func (u *usage) blocks(ends []int) []int {
	blocks := make([]int, u.forward)
	for i := range blocks {
		blocks[i] = u.program[i].Block
		if segment, _ := slices.BinarySearch(ends, i+1); segment < len(ends) {
			blocks[i] = -1 - segment
		}
	}
	return blocks
}

// weights returns, for each position of the forward pass, the bytes that were
// saved for the backward pass before it, and those that a cut there would have to keep.
func (u *usage) weights() (saved, crossing []int) {
	saved, crossing = make([]int, u.forward+1), make([]int, u.forward+1)
	for buffer, use := range u.buffers {
		if use.readBackward && use.writers[0] < u.forward {
			saved[use.writers[0]+1] += buffer.Bytes()
		}
		if len(use.forwardReaders) > 0 {
			crossing[use.writers[0]+1] += buffer.Bytes()
			crossing[slices.Max(use.forwardReaders)+1] -= buffer.Bytes()
		}
	}
	for i := 1; i <= u.forward; i++ {
		saved[i] += saved[i-1]
		crossing[i] += crossing[i-1]
	}
	return saved, crossing
}

// cutForward returns the ends of segments that save about equally much. Each
// end is the narrowest place within half a segment of its ideal one.
func cutForward(saved, crossing []int, segments int) []int {
	forward := len(saved) - 1
	size := max(saved[forward]/segments, 1)
	distance := func(i int) int { return min(saved[i]%size, size-saved[i]%size) }
	var ends []int
	previous := 0
	for i := 1; i < forward; i++ {
		nearest := (saved[i] + size/2) / size
		if nearest > previous {
			ends, previous = append(ends, i), nearest
		}
		if len(ends) == 0 {
			continue
		}
		end := &ends[len(ends)-1]
		if crossing[i] < crossing[*end] || crossing[i] == crossing[*end] && distance(i) < distance(*end) {
			*end = i
		}
	}
	return append(ends, forward)
}
