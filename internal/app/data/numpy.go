package data

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
	"strings"

	"codeberg.org/sbinet/npyio/npy"
	"github.com/x448/float16"
)

const maxNumPyHeader = 1 << 16

var numPyElements = map[string]func(binary.ByteOrder) element{
	"b1": elementOf[uint8], "u1": elementOf[uint8], "i1": elementOf[int8],
	"u2": elementOf[uint16], "i2": elementOf[int16], "u4": elementOf[uint32], "i4": elementOf[int32],
	"u8": elementOf[uint64], "i8": elementOf[int64],
	"f2": halfElement, "f4": elementOf[float32], "f8": elementOf[float64],
}

func halfElement(order binary.ByteOrder) element {
	return element{2, func(raw []byte, dst []float64) {
		for i := range dst {
			dst[i] = float64(float16.Frombits(order.Uint16(raw[2*i:])).Float32())
		}
	}}
}

// openNumPy leaves the header and strings to npyio. Numbers are streamed as
// for IDX, because npyio reads those that a truncated file lacks as zeros.
func openNumPy(r *bufio.Reader) (*array, error) {
	source := &counter{r: r}
	reader, err := readNumPyHeader(r, source)
	if err != nil {
		return nil, err
	}
	header := reader.Header.Descr
	a := &array{r: r, shape: header.Shape, columnMajor: header.Fortran}
	dtype := strings.Trim(header.Type, "'")
	var order binary.ByteOrder = binary.LittleEndian
	if strings.HasPrefix(dtype, ">") {
		order = binary.BigEndian
	}
	kind := strings.TrimLeft(dtype, "<>|=")
	if element, known := numPyElements[kind]; known {
		a.element = element(order)
		return a, nil
	}
	for prefix, characterSize := range map[string]int{"U": 4, "S": 1} {
		digits, found := strings.CutPrefix(kind, prefix)
		if length, err := strconv.Atoi(digits); found && err == nil && length > 0 && length <= maxLabel {
			a.element.size = length * characterSize
			a.readText = func() (text string, err error) {
				start := source.count
				if err = reader.Read(&text); err == nil && source.count-start < uint64(a.element.size) {
					err = io.ErrUnexpectedEOF
				}
				return text, err
			}
			return a, nil
		}
	}
	return nil, fmt.Errorf("its type is %.60s: save features with astype(\"float32\"), and labels as numbers or with astype(str)", dtype)
}

// readNumPyHeader guards npyio, which allocates whatever length a header
// claims and panics on some malformed ones.
func readNumPyHeader(r *bufio.Reader, source io.Reader) (reader *npy.Reader, err error) {
	head, err := r.Peek(12)
	if err != nil {
		return nil, inHeader(err)
	}
	length := uint32(binary.LittleEndian.Uint16(head[8:]))
	if head[6] > 1 {
		length = binary.LittleEndian.Uint32(head[8:])
	}
	if length > maxNumPyHeader {
		return nil, fmt.Errorf("its header claims %d bytes, past the limit of %d", length, maxNumPyHeader)
	}
	defer func() {
		if recover() != nil {
			reader, err = nil, fmt.Errorf("its NumPy header of %d bytes is malformed or truncated", length)
		}
	}()
	if reader, err = npy.NewReader(source); err != nil {
		return nil, inHeader(err)
	}
	return reader, nil
}
