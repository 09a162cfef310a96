package data

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

var idxMagic = []byte{0, 0}

var idxElements = map[byte]func(binary.ByteOrder) element{
	0x08: elementOf[uint8], 0x09: elementOf[int8], 0x0B: elementOf[int16],
	0x0C: elementOf[int32], 0x0D: elementOf[float32], 0x0E: elementOf[float64],
}

// openIDX reads the header of MNIST's format: two zero bytes, the element's
// type, the number of axes, and the length of each.
func openIDX(r io.Reader) (*array, error) {
	var head [4]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return nil, inHeader(err)
	}
	element, known := idxElements[head[2]]
	if !known || !bytes.HasPrefix(head[:], idxMagic) {
		return nil, fmt.Errorf("it starts with the bytes % x, so it is not an IDX or NumPy file", head)
	}
	sides := make([]uint32, head[3])
	if err := binary.Read(r, binary.BigEndian, sides); err != nil {
		return nil, inHeader(err)
	}
	a := &array{r: r, element: element(binary.BigEndian)}
	for _, side := range sides {
		a.shape = append(a.shape, int(side))
	}
	return a, nil
}

func inHeader(err error) error {
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("%w in its header", err)
}
