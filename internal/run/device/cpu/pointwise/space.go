package pointwise

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// axis is one dimension of a Map, with each operand's stride in bytes.
type axis struct {
	size    int
	reduced bool
	strides [program.MaxOperands]int
}

// space is a Map's points as a matrix, repeated over outer axes.
type space struct {
	axes     [program.MaxRank]axis // outermost first; the last two are the rows and the columns
	rank     int
	operands int
	size     int // of an element
}

func (s *space) rows() *axis { return &s.axes[s.rank-2] }

func (s *space) cols() *axis { return &s.axes[s.rank-1] }

// collapse drops axes of size 1 and joins neighbours that every operand steps
// through evenly.
func (s *space) collapse(instr *program.Instr) {
	s.operands, s.size = len(instr.In)+len(instr.Out), instr.Out[0].DType().Size()
	reduced := slices.IndexFunc(instr.Expr.Results, func(r program.Result) bool { return r.Reduce != program.NoReduce })
	for dim, size := range instr.Out[0].Shape {
		if size == 1 {
			continue
		}
		next := &s.axes[s.rank]
		next.size, next.reduced = size, reduced >= 0 && instr.Out[reduced].Strides[dim] == 0
		for i := range instr.In {
			next.strides[i] = instr.In[i].Strides[dim] * s.size
		}
		for i := range instr.Out {
			next.strides[len(instr.In)+i] = instr.Out[i].Strides[dim] * s.size
		}
		if s.rank > 0 && s.continues(s.cols(), next) {
			s.cols().size *= size
			s.cols().strides = next.strides
		} else {
			s.rank++
		}
	}
	for ; s.rank < 2; s.rank++ {
		s.axes[1], s.axes[0] = s.axes[0], axis{size: 1}
		s.axes[1].size = max(s.axes[1].size, 1)
	}
}

func (s *space) continues(outer, inner *axis) bool {
	for i := range s.operands {
		if outer.strides[i] != inner.strides[i]*inner.size {
			return false
		}
	}
	return true
}

func (s *space) reduces() bool {
	for i := range s.rank {
		if s.axes[i].reduced {
			return true
		}
	}
	return false
}

// isNarrow reports whether the space is many rows so short that starting each
// costs more than its arithmetic, as in an image of few channels. An operand
// that is the same in every row is then repeated over a tile, once, so that
// steps can take the whole tile as one row.
func (s *space) isNarrow() bool {
	const fewestRows, mostBytes = 2048, 2 * lineBytes
	return s.rank == 2 && !s.cols().reduced && s.rows().size >= fewestRows && s.cols().size*s.size <= mostBytes
}

// suitsTilesOf reports whether small tiles would cut no row, unless there is only one.
func (s *space) suitsTilesOf(bytes int) bool {
	return !s.cols().reduced && s.transposedAxis() < 0 && (s.cols().size*s.size <= bytes || s.rows().size == 1)
}

// sameStrides reports whether two operands could be the same view.
func (s *space) sameStrides(a, b int) bool {
	for i := range s.rank {
		if s.axes[i].strides[a] != s.axes[i].strides[b] {
			return false
		}
	}
	return true
}

// chooseRows moves the best axis for the rows of a tile into place. It reports
// whether some operand is then transposed.
func (s *space) chooseRows(tile int) (transposed bool) {
	best := s.transposedAxis()
	transposed = best >= 0
	if !transposed {
		best = s.rank - 2
		for i := best - 1; i >= 0 && s.axes[best].size*s.cols().size < tile/4; i-- {
			if s.axes[i].size > s.axes[best].size {
				best = i
			}
		}
	}
	for i := best; i < s.rank-2; i++ {
		s.axes[i], s.axes[i+1] = s.axes[i+1], s.axes[i]
	}
	return transposed
}

// transposedAxis finds the axis along which an operand is contiguous although
// its columns are far apart, or returns -1.
func (s *space) transposedAxis() int {
	for operand := range s.operands {
		for i := s.rank - 2; i >= 0 && s.cols().strides[operand] > s.size; i-- {
			if s.axes[i].strides[operand] == s.size {
				return i
			}
		}
	}
	return -1
}

// grid cuts a space into tiles and puts them in order. The tiles that feed one
// tile of the reduced outputs, a cell, come one after another.
type grid struct {
	loops   []loop // outermost first
	strides []int  // of each operand in each loop, loop by loop

	rows, cols             extent
	cells, tilesPerCell    int
	operands, elementBytes int
}

// loop runs over an outer axis, or over the tiles along the rows or columns.
type loop struct {
	count int
	along variation
}

// extent describes the rows or the columns of tiles.
type extent struct {
	tile, last int // the size of each tile, but for the last
	reduced    bool
}

const (
	// lineBytes is the size of a cache line, and of the widest vector.
	lineBytes = 64
	// transposedLines is how much of each of its own rows a transposed operand
	// gives to one tile.
	transposedLines = 2
)

// cut lays tiles of about tileBytes over the space. When the columns are reduced,
// their width depends on nothing but the number of columns, and so neither does
// the order in which a row is summed.
func (s *space) cut(tileBytes int) grid {
	tile, line := tileBytes/s.size, lineBytes/s.size
	transposed := s.chooseRows(tile)
	rows, cols := s.rows(), s.cols()

	width := tile
	if transposed && !cols.reduced {
		width = tile / min(rows.size, transposedLines*line) &^ (line - 1)
	}
	width = evenShare(cols.size, width, line)
	height := max(tile/width, 1)
	if transposed {
		height = evenShare(rows.size, max(height&^(line-1), line), line)
	} else {
		height = evenShare(rows.size, height, 1)
	}

	g := grid{
		rows:  extent{height, (rows.size-1)%height + 1, rows.reduced},
		cols:  extent{width, (cols.size-1)%width + 1, cols.reduced},
		cells: 1, tilesPerCell: 1, operands: s.operands, elementBytes: s.size,
	}
	for _, reduced := range [...]bool{false, true} {
		for i := range s.rank {
			switch a := &s.axes[i]; {
			case a.reduced != reduced:
			case a == rows:
				g.addLoop(a, height, byRow)
			case a == cols:
				g.addLoop(a, width, byCol)
			default:
				g.addLoop(a, 1, uniform)
			}
		}
	}
	return g
}

// evenShare cuts n into nearly equal parts of at most limit, which is a
// multiple of unit. The size is a multiple of unit too, if there are several.
func evenShare(n, limit, unit int) int {
	if n <= limit {
		return n
	}
	return prim.EvenPart(n, limit, unit)
}

func (g *grid) addLoop(a *axis, step int, along variation) {
	count := prim.CeilDiv(a.size, step)
	if count == 1 {
		return
	}
	g.loops = append(g.loops, loop{count, along})
	g.strides = slices.Grow(g.strides, g.operands)
	for _, stride := range a.strides[:g.operands] {
		g.strides = append(g.strides, stride*step)
	}
	if a.reduced {
		g.tilesPerCell *= count
	} else {
		g.cells *= count
	}
}

func (g *grid) tileBytes() int { return g.rows.tile * g.cols.tile * g.elementBytes }

// depth returns the innermost loop that moves an operand, or -1.
func (g *grid) depth(operand int) int {
	depth := len(g.loops) - 1
	for depth >= 0 && g.strides[depth*g.operands+operand] == 0 {
		depth--
	}
	return depth
}

// cursor is a position in a grid.
type cursor struct {
	index      [program.MaxRank]int
	offsets    [program.MaxOperands]int // of each operand's tile
	rows, cols int
}

// seek puts a new cursor on the given tile.
func (g *grid) seek(c *cursor, tile int) {
	c.rows, c.cols = g.rows.tile, g.cols.tile
	for depth := len(g.loops) - 1; tile > 0; depth-- {
		g.shift(c, depth, tile%g.loops[depth].count)
		tile /= g.loops[depth].count
	}
}

// advance goes to the next tile, and returns the outermost loop that moved.
func (g *grid) advance(c *cursor) int {
	depth := len(g.loops) - 1
	for ; depth >= 0; depth-- {
		if c.index[depth]+1 < g.loops[depth].count {
			g.shift(c, depth, 1)
			break
		}
		g.shift(c, depth, -c.index[depth])
	}
	return depth
}

// alikeAhead returns how many turns the innermost loop has left before its last,
// whose tile may be smaller.
func (g *grid) alikeAhead(c *cursor) int {
	depth := len(g.loops) - 1
	if depth < 0 {
		return 0
	}
	return max(g.loops[depth].count-2-c.index[depth], 0)
}

// nextOffset returns how far the innermost loop will move an operand, or 0 on
// its last turn.
func (g *grid) nextOffset(c *cursor, operand int) int {
	depth := len(g.loops) - 1
	if c.index[depth]+1 == g.loops[depth].count {
		return 0
	}
	return g.strides[depth*g.operands+operand]
}

func (g *grid) shift(c *cursor, depth, by int) {
	c.index[depth] += by
	for operand, stride := range g.strides[depth*g.operands:][:g.operands] {
		c.offsets[operand] += by * stride
	}
	last := c.index[depth] == g.loops[depth].count-1
	switch g.loops[depth].along {
	case byRow:
		c.rows = g.rows.size(last)
	case byCol:
		c.cols = g.cols.size(last)
	}
}

func (e *extent) size(last bool) int {
	if last {
		return e.last
	}
	return e.tile
}
