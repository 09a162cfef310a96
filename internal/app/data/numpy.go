package data

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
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
	reader, err := readNumPyHeader(source)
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

var (
	numPyType  = regexp.MustCompile(`['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|(\[))`)
	numPyOrder = regexp.MustCompile(`['"]fortran_order['"]\s*:\s*(True|False)`)
	numPyShape = regexp.MustCompile(`['"]shape['"]\s*:\s*(\([\d,\s]*\))`)
)

// readNumPyHeader spells the header again as numpy.save does, which is the
// only way that npyio knows. Gorgonia's WriteNpy has another, and format 3.0
// differs from 2.0 only in allowing UTF-8.
func readNumPyHeader(r io.Reader) (*npy.Reader, error) {
	var start [12]byte // the magic, the version, and a length of two or four bytes
	_, err := io.ReadFull(r, start[:10])
	if version := start[6]; err == nil && version > 3 {
		return nil, fmt.Errorf("it is in NumPy's format %d, and only 1 to 3 are known", version)
	} else if err == nil && version > 1 {
		_, err = io.ReadFull(r, start[10:])
	}
	if err != nil {
		return nil, inHeader(err)
	}
	length := binary.LittleEndian.Uint32(start[8:])
	if length > maxNumPyHeader {
		return nil, fmt.Errorf("its header claims %d bytes, past the limit of %d", length, maxNumPyHeader)
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(r, text); err != nil {
		return nil, inHeader(err)
	}
	dtype, order, shape := numPyType.FindSubmatch(text), numPyOrder.FindSubmatch(text), numPyShape.FindSubmatch(text)
	switch {
	case dtype == nil || order == nil || shape == nil || bytes.ContainsAny(dtype[1], "{}:"):
		return nil, fmt.Errorf("its NumPy header of %d bytes is malformed", length)
	case dtype[2] != nil:
		return nil, errors.New("it is a structured array: save it as CSV, or as a plain matrix")
	}
	text = fmt.Appendf(nil, "{'descr': '%s', 'fortran_order': %s, 'shape': %s, }\n", dtype[1], order[1], shape[1])
	usual := binary.LittleEndian.AppendUint32(append(npy.Magic[:], 2, 0), uint32(len(text)))
	return npy.NewReader(io.MultiReader(bytes.NewReader(append(usual, text...)), r))
}
