package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
)

// tiling cuts a batch's results into the tiles of a filter's gradient, and groups
// those into chunks. A line is a row of tiles; lines count on from one image to the next.
type tiling struct {
	perImage, lines, cols int
	chunkLines, chunkCols int
}

// chunk is the tiles that are transformed and multiplied together.
type chunk struct{ lines, cols span }

func (c chunk) tiles() int { return c.lines.len() * c.cols.len() }

// newTiling makes chunks of about so many tiles.
func newTiling(c *correlation, tiles int) tiling {
	t := tiling{perImage: prim.CeilDiv(c.y.positions, gradSide), cols: prim.CeilDiv(c.x.positions, gradSide)}
	t.lines, t.chunkCols = c.images*t.perImage, prim.EvenPart(t.cols, tiles, 1)
	t.chunkLines = prim.EvenPart(t.lines, (tiles+t.chunkCols/2)/t.chunkCols, 1)
	return t
}

func (t *tiling) chunkTiles() int { return t.chunkLines * t.chunkCols }
func (t *tiling) count() int {
	return prim.CeilDiv(t.lines, t.chunkLines) * prim.CeilDiv(t.cols, t.chunkCols)
}

// chunk has no lines past the last one.
func (t *tiling) chunk(index int) chunk {
	across := prim.CeilDiv(t.cols, t.chunkCols)
	line, col := min(index/across*t.chunkLines, t.lines), index%across*t.chunkCols
	return chunk{span{line, min(line+t.chunkLines, t.lines)}, span{col, min(col+t.chunkCols, t.cols)}}
}

// picture is a batch of images under a tiling, whose first tile starts at the
// pixel (top, left). Steps are in bytes.
type picture struct {
	at                      unsafe.Pointer
	height, width, channels int
	top, left               int
	image, y, x             int
}

func (c *correlation) source(size int) picture {
	p := picture{height: c.y.source, width: c.x.source, channels: c.channels, top: c.y.origin, left: c.x.origin, x: c.channels * size}
	p.y = p.width * p.x
	p.image = p.height * p.y
	return p
}

func (c *correlation) results() picture {
	return picture{height: c.y.positions, width: c.x.positions, channels: c.outputs, image: c.result.image, y: c.result.y, x: c.result.x}
}

// points is the side of a tile's transform.
const points = gradSide + 2

// transformer takes a picture into planes, a line at a time. It transforms each
// column of pixels once, for all tiles that share it, into a strip that stays in
// L1, and then each row of the strip. The strip holds the padding on both sides.
type transformer struct {
	*base
	*tiling
	planes
	apply func(spatial.Lines)
	reads int // pixels

	strip    section
	stripRow int
	// outside stands for the rows above and below an image.
	outside section
}

// newTransformer makes room for some of a picture's channels.
func newTransformer(b *base, scratch *layout, t *tiling, apply func(spatial.Lines), reads int, p picture, channels int) transformer {
	w := transformer{base: b, tiling: t, planes: b.newPlanes(scratch, gradPlanes, t.chunkTiles(), channels), apply: apply, reads: reads}
	width := w.extent(t.chunkCols)
	w.stripRow = oddLines(width * channels * b.size)
	w.strip, w.outside = scratch.add(points*w.stripRow), scratch.add(width*p.x)
	return w
}

// extent returns how many pixels of a row, or of a column, so many tiles cover.
func (w *transformer) extent(tiles int) int { return (tiles-1)*gradSide + w.reads }

// columns returns a chunk's first column of pixels and, counted from it, those that the picture has.
func (w *transformer) columns(p *picture, c chunk) (first int, inside span) {
	first, width := p.left+c.cols.start*gradSide, w.extent(c.cols.len())
	inside.start = min(max(-first, 0), width)
	inside.end = max(min(p.width-first, width), inside.start)
	return first, inside
}

// rows finds a line's rows of pixels, from column x on, and reports whether any lies outside.
func (w *transformer) rows(rows []unsafe.Pointer, p *picture, line, x int, scratch []byte) (outside bool) {
	image, top := line/w.perImage, p.top+line%w.perImage*gradSide
	for i := range rows {
		if y := top + i; y >= 0 && y < p.height {
			rows[i] = unsafe.Add(p.at, image*p.image+y*p.y+x*p.x)
		} else {
			rows[i], outside = w.outside.at(scratch), true
		}
	}
	return outside
}

// spaced fills pixels with evenly spaced addresses.
func spaced(pixels []unsafe.Pointer, first unsafe.Pointer, step int) {
	for i := range pixels {
		pixels[i] = unsafe.Add(first, i*step)
	}
}

// fill transforms a chunk of a picture into the planes.
func (w *transformer) fill(p *picture, c chunk, scratch []byte) {
	pixel, strip := p.channels*w.size, w.strip.of(scratch)
	first, inside := w.columns(p, c)
	for row := range points {
		clear(strip[row*w.stripRow:][:inside.start*pixel])
		clear(strip[row*w.stripRow:][inside.end*pixel : w.extent(c.cols.len())*pixel])
	}
	down := spatial.Lines{Channels: p.channels, Rows: 1, Count: inside.len(), FromStep: p.x, ToStep: pixel}
	if p.x == pixel { // all channels are taken, so a row is one long pixel
		down.Count, down.Channels = 1, inside.len()*p.channels
	}
	spaced(down.To[:], unsafe.Add(w.strip.at(scratch), inside.start*pixel), w.stripRow)
	across := spatial.Lines{
		Channels: p.channels, Count: c.cols.len(), FromStep: gradSide * pixel, ToStep: w.pitch,
		Rows: points, FromDown: w.stripRow, ToDown: points * w.plane,
	}
	spaced(across.From[:w.reads], w.strip.at(scratch), pixel)
	zeroed := false
	for i := range c.lines.len() {
		if inside.len() > 0 {
			if w.rows(down.From[:w.reads], p, c.lines.start+i, first+inside.start, scratch) && !zeroed {
				clear(w.outside.of(scratch))
				zeroed = true
			}
			w.apply(down)
		}
		spaced(across.To[:], unsafe.Add(w.at(scratch), i*c.cols.len()*w.pitch), w.plane)
		w.apply(across)
	}
}

// region returns the memory under a chunk, without the rows that it shares with the line above.
func (w *transformer) region(p *picture, c chunk) gemm.Region {
	first, inside := w.columns(p, c)
	offset := func(line, row int) int {
		return line/w.perImage*p.image + min(max(p.top+line%w.perImage*gradSide+row, 0), p.height)*p.y
	}
	shared := min(c.lines.start%w.perImage, 1) * (w.reads - gradSide)
	top, bottom := offset(c.lines.start, shared), offset(c.lines.end-1, w.reads)
	if c.lines.len() == 0 || inside.len() == 0 || top >= bottom {
		return gemm.Region{}
	}
	corner := gemm.Matrix{At: unsafe.Add(p.at, top+(first+inside.start)*p.x), Row: p.y, Col: w.size}
	return w.engine.Region(corner, (bottom-top)/p.y, inside.len()*p.x/w.size)
}
