package data

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"codeberg.org/sbinet/npyio/npy"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// readPath tells the format from the content, so names do not matter.
func readPath(path string, pick picker, fromBundle func(bundle) (*samples, error)) (*samples, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	read := func(b bundle, err error) (*samples, error) {
		if err != nil {
			return nil, err
		}
		return fromBundle(b)
	}
	if info.IsDir() {
		return read(folderBundle(path))
	}
	r, err := unpack(file)
	switch {
	case err != nil:
		return nil, err
	case startsWith(r, []byte("PK\x03\x04")):
		return read(zipBundle(file, info.Size()))
	case startsWith(r, npy.Magic[:]), startsWith(r, idxMagic):
		return readLoneArray(r, pick)
	}
	return readTable(r, pick)
}

func startsWith(r *bufio.Reader, magic []byte) bool {
	head, _ := r.Peek(len(magic)) // the error comes again with the next read
	return bytes.Equal(head, magic)
}

// unpack removes gzip, if it is there.
func unpack(file io.Reader) (*bufio.Reader, error) {
	packed := &counter{r: file}
	r := bufio.NewReaderSize(packed, 1<<16)
	if !startsWith(r, []byte{0x1f, 0x8b}) {
		return r, nil
	}
	unpacked, err := gzip.NewReader(r)
	if err != nil {
		return nil, err
	}
	guard := &counter{r: unpacked, check: func(count uint64) error { return checkExpansion(packed.count, count) }}
	return bufio.NewReaderSize(guard, 1<<16), nil
}

// counter counts the bytes read, and fails from the moment that check does.
type counter struct {
	r     io.Reader
	count uint64
	check func(count uint64) error
}

func (c *counter) Read(p []byte) (int, error) {
	if c.check != nil {
		if err := c.check(c.count); err != nil {
			return 0, err
		}
	}
	n, err := c.r.Read(p)
	c.count += uint64(n)
	return n, err
}

// filter rewrites a stream byte by byte, and drops the bytes that keep refuses.
type filter struct {
	r    io.Reader
	keep func(byte) (byte, bool)
}

func (f filter) Read(p []byte) (kept int, err error) {
	for kept == 0 && err == nil && len(p) > 0 {
		var n int
		n, err = f.r.Read(p)
		for _, b := range p[:n] {
			if b, keep := f.keep(b); keep {
				p[kept] = b
				kept++
			}
		}
	}
	return kept, err
}

// asText decodes what a byte-order mark announces, and ends every line with "\n".
func asText(r io.Reader) io.Reader {
	var previous byte
	return filter{transform.NewReader(r, unicode.BOMOverride(transform.Nop)), func(b byte) (byte, bool) {
		secondHalf := previous == '\r' && b == '\n'
		previous = b
		if b == '\r' {
			return '\n', true
		}
		return b, !secondHalf
	}}
}

// inFile puts the name of the data before an error, once.
func inFile(path string, err error) error {
	if err == nil {
		return nil
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && failed.Path == path {
		err = failed.Err
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("it is truncated (%v): copy or download it again", err) //nolint:errorlint // so that an outer call does not add this twice
	}
	return fmt.Errorf("%s: %w", cmp.Or(path, "the embedded digits"), err)
}
