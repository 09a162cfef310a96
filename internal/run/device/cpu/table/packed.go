package table

import (
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// packed is a gradient of which only the listed rows are held. Past those, sums is all zeros.
type packed[T vec.Float] struct {
	width       int
	sums        []T
	rows, sizes []int64
	places      []int32
}

func (p *packed[T]) count() int { return int(p.sizes[program.SizeRows]) }

func (p *packed[T]) used() []T { return p.sums[:p.count()*p.width] }

func (p *packed[T]) row(matrix []T, i int) []T { return matrix[i*p.width:][:p.width] }

// placeOf returns a row's place in the list, and lists it if it is new.
func (p *packed[T]) placeOf(row int) int {
	if p.places[row] == 0 {
		p.rows[p.count()] = int64(row)
		p.sizes[program.SizeRows]++
		p.places[row] = int32(p.count())
	}
	return int(p.places[row]) - 1
}

func (p *packed[T]) reset(dense []T) {
	clear(p.used())
	for _, row := range p.rows[:p.count()] {
		p.places[row] = 0
		if dense != nil {
			clear(p.row(dense, int(row)))
		}
	}
	p.sizes[program.SizeRows] = 0
}

func (p *packed[T]) finish(dense []T) {
	if p.count() < len(p.rows) {
		p.rows[p.count()] = -1
	}
	if dense == nil {
		return
	}
	for place, row := range p.rows[:p.count()] {
		copy(p.row(dense, int(row)), p.row(p.sums, place))
	}
}

// resize makes room for so many units in the length of a collective. A length that
// changes must be planned anew, so one that is a little too long is kept.
func (p *packed[T]) resize(size, needed, most, unit int) {
	if old := int(p.sizes[size]) / unit; old < needed || old > needed+needed/4 {
		p.sizes[size] = int64(min(needed+needed/16, most) * unit)
	}
}

func (p *packed[T]) bitmapWords() int { return prim.CeilDiv(len(p.places), 32) }

// partLength returns the words that each rank sends of its rows, and whether they are a bitmap.
func (p *packed[T]) partLength(counts []int64) (words int, isBitmap bool) {
	return int(p.sizes[program.SizeLists]) / len(counts), int(slices.Max(counts)) > p.bitmapWords()
}

func (p *packed[T]) list(counts []int64, lists []int32, rank int) {
	p.resize(program.SizeLists, min(int(slices.Max(counts)), p.bitmapWords()), p.bitmapWords(), len(counts))
	words, isBitmap := p.partLength(counts)
	part := lists[rank*words:][:words]
	clear(part)
	for i, row := range p.rows[:p.count()] {
		if isBitmap {
			part[row/32] |= 1 << (row % 32)
		} else {
			part[i] = int32(row)
		}
	}
}

// unite reads the ranks' rows in rank order, and moves each that is new to the
// next place. If rank 0 has the rows 7 and 2, and rank 1 has 5 and 7, then both
// end with 7, 2, 5. Rank 1 swaps 7 to the front, lists 2 with a row of zeros and
// swaps that into second place, and finds 5 where it belongs.
func (p *packed[T]) unite(counts []int64, lists []int32) {
	words, isBitmap := p.partLength(counts)
	next := 0
	for rank, count := range counts {
		part := lists[rank*words:][:words]
		if !isBitmap {
			for _, row := range part[:count] {
				next = p.bringTo(next, int(row))
			}
			continue
		}
		for i, word := range part {
			for left := uint32(word); left != 0; left &= left - 1 {
				next = p.bringTo(next, 32*i+bits.TrailingZeros32(left))
			}
		}
	}
	p.resize(program.SizeSums, p.count(), len(p.rows), p.width)
}

// bringTo puts a row at a place unless it lies before that, and returns the place that is next to be filled.
func (p *packed[T]) bringTo(place, row int) int {
	from := p.placeOf(row)
	if from < place {
		return place
	}
	if from > place {
		a, b, displaced := p.row(p.sums, from), p.row(p.sums, place), p.rows[place]
		for i := range a {
			a[i], b[i] = b[i], a[i]
		}
		p.rows[from], p.rows[place] = displaced, int64(row)
		p.places[displaced], p.places[row] = int32(from+1), int32(place+1)
	}
	return place + 1
}
