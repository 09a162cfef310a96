package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// axis is one direction of a sliding window: tap t at position p reads the
// source at origin + p*stride + t*gap.
type axis struct {
	source, positions         int
	origin, stride, taps, gap int
}

func windowAxis(w prim.Window, direction, source, positions int) axis {
	return axis{
		source: source, positions: positions, origin: -w.Pad[direction],
		stride: w.Stride[direction], taps: w.Size[direction], gap: w.Dilation[direction],
	}
}

// span returns how much of the padded source some adjacent positions read.
func (a axis) span(positions int) int { return (positions-1)*a.stride + (a.taps-1)*a.gap + 1 }

// bands cuts a batch into runs of window positions: several whole images, or
// some rows of one. A task copies one band's part of the source, with its
// padding, into memory that stays in the cache. There the element under any
// tap is at the sum of a position's offset and a tap's, which is what gemm reads.
type bands struct {
	y, x             axis
	images, channels int
	size             int // bytes in an element
	vectors          *vec.Set

	bandImages, bandRows int
	// Bytes between the staged pixels, rows and images.
	pixel, row, image int
}

// band is a run of positions; first counts them from the start of the batch.
type band struct {
	image, images, row, rows int
	first, positions         int
}

// newBands makes bands of at most the given positions, or else of one row.
// With spread, it pads pixels so that a walk across them uses the whole cache.
func (b *base) newBands(images, channels int, y, x axis, positions int, spread bool) bands {
	s := bands{y: y, x: x, images: images, channels: channels, size: b.size, vectors: b.vectors}
	s.bandRows = prim.EvenPart(y.positions, max(positions/x.positions, 1), 1)
	s.bandImages = prim.EvenPart(images, max(positions/(y.positions*x.positions), 1), 1)
	s.pixel = channels * b.size
	if spread && s.pixel > cacheLine {
		s.pixel = oddLines(s.pixel)
	}
	s.row = x.span(x.positions) * s.pixel
	s.image = y.span(s.bandRows) * s.row
	return s
}

func (s *bands) perImage() int    { return prim.CeilDiv(s.y.positions, s.bandRows) }
func (s *bands) count() int       { return prim.CeilDiv(s.images, s.bandImages) * s.perImage() }
func (s *bands) positions() int   { return s.bandImages * s.bandRows * s.x.positions }
func (s *bands) depth() int       { return s.channels * s.y.taps * s.x.taps }
func (s *bands) stagedBytes() int { return s.bandImages * s.image }

func (s *bands) band(index int) band {
	b := band{image: index / s.perImage() * s.bandImages, row: index % s.perImage() * s.bandRows}
	b.images, b.rows = min(s.bandImages, s.images-b.image), min(s.bandRows, s.y.positions-b.row)
	b.first, b.positions = (b.image*s.y.positions+b.row)*s.x.positions, b.images*b.rows*s.x.positions
	return b
}

// positionOffsets fills the table of a full band; a smaller one uses its start.
func (s *bands) positionOffsets(table []int) {
	for image := range s.bandImages {
		for y := range s.bandRows {
			for x := range s.x.positions {
				table[x] = image*s.image + y*s.y.stride*s.row + x*s.x.stride*s.pixel
			}
			table = table[s.x.positions:]
		}
	}
}

// tapOffsets fills a table in a filter's order: by channel, row and column.
// With mirrored, rows and columns run backwards.
func (s *bands) tapOffsets(table []int, mirrored bool) {
	taps := s.y.taps * s.x.taps
	for tap := range taps {
		place := tap
		if mirrored {
			place = taps - 1 - tap
		}
		offset := place/s.x.taps*s.y.gap*s.row + place%s.x.taps*s.x.gap*s.pixel
		for channel := range s.channels {
			table[channel*taps+tap] = offset + channel*s.size
		}
	}
}

// stage copies and pads the part of the source that a band reads.
func (s *bands) stage(staged []byte, source unsafe.Pointer, b band) {
	pixel, width := s.channels*s.size, s.x.span(s.x.positions)
	left := min(max(-s.x.origin, 0), width)
	right := max(min(s.x.source-s.x.origin, width), left)
	top := s.y.origin + b.row*s.y.stride
	for image := range b.images {
		for i := range s.y.span(b.rows) {
			row, y := staged[image*s.image+i*s.row:][:s.row], top+i
			if y < 0 || y >= s.y.source || left == right {
				clear(row)
				continue
			}
			clear(row[:left*s.pixel])
			clear(row[right*s.pixel:])
			from := bytesAt(source, (((b.image+image)*s.y.source+y)*s.x.source+s.x.origin+left)*pixel, (right-left)*pixel)
			if s.pixel == pixel {
				copy(row[left*pixel:], from)
				continue
			}
			s.vectors.Move(
				vec.View{At: unsafe.Pointer(&row[left*s.pixel]), RowStep: s.pixel, ColStep: s.size},
				vec.View{At: unsafe.Pointer(&from[0]), RowStep: pixel, ColStep: s.size},
				right-left, s.channels, false)
		}
	}
}

// region returns the source that a band reads, or nothing past the last band.
func (s *bands) region(source unsafe.Pointer, index int) gemm.Region {
	if index >= s.count() {
		return gemm.Region{}
	}
	b, row := s.band(index), s.x.source*s.channels*s.size
	top := s.y.origin + b.row*s.y.stride
	top, bottom := max(top, 0), min(top+s.y.span(b.rows), s.y.source)
	if top >= bottom {
		return gemm.Region{}
	}
	return gemm.Run(unsafe.Add(source, (b.image*s.y.source+top)*row), ((b.images-1)*s.y.source+bottom-top)*row)
}
