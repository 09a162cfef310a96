package data

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
)

const blockValues = 1 << 16

// matrix holds rows of features in blocks, so that it grows with what has been
// read and never with what a header claims. A block of whole numbers from 0 to
// 255 takes a byte for each.
type matrix struct {
	width, rows int
	perBlock    int
	blocks      []block
	// open is the block being filled, and stored the size of the others.
	open   []float32
	stored int64
}

type block struct {
	bytes  []uint8
	floats []float32
}

func newMatrix(width int) *matrix { return &matrix{width: width, perBlock: max(1, blockValues/width)} }

func (m *matrix) add(row []float32) error {
	if len(m.open) == m.perBlock*m.width {
		m.seal()
	}
	if m.rows >= maxSamples || m.stored > maxBytes {
		return fmt.Errorf("it is past the limit of %d samples or %s", maxSamples, byteCount(maxBytes))
	}
	m.open = append(m.open, row...)
	m.rows++
	return nil
}

func (m *matrix) seal() {
	if slices.ContainsFunc(m.open, func(value float32) bool { return float32(uint8(int32(value))) != value }) {
		m.blocks = append(m.blocks, block{floats: slices.Clone(m.open)})
		m.stored += 4 * int64(len(m.open))
	} else {
		bytes := make([]uint8, len(m.open))
		for i, value := range m.open {
			bytes[i] = uint8(value)
		}
		m.blocks = append(m.blocks, block{bytes: bytes})
		m.stored += int64(len(bytes))
	}
	m.open = m.open[:0]
}

func (m *matrix) locate(row int) (from block, start int) {
	from = block{floats: m.open}
	if index := row / m.perBlock; index < len(m.blocks) {
		from = m.blocks[index]
	}
	return from, row % m.perBlock * m.width
}

func (m *matrix) at(row, column int) float32 {
	from, start := m.locate(row)
	if from.bytes == nil {
		return from.floats[start+column]
	}
	return float32(from.bytes[start+column])
}

func (m *matrix) read(row int, dst []float32) {
	from, start := m.locate(row)
	if from.bytes == nil {
		copy(dst, from.floats[start:][:m.width])
		return
	}
	for i, value := range from.bytes[start:][:m.width] {
		dst[i] = float32(value)
	}
}

// writeTo feeds every value to a hash, which takes any write.
func (m *matrix) writeTo(hash io.Writer) {
	var scratch []byte
	for _, b := range append(slices.Clip(m.blocks), block{floats: m.open}) {
		scratch, _ = binary.Append(append(scratch[:0], b.bytes...), binary.LittleEndian, b.floats)
		_, _ = hash.Write(scratch)
	}
}
