package data

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	minText = 32
	// A text's last tenth is held out.
	textHeldOut = 10
)

// Text is a text for a language model, whose tokens are bytes.
type Text struct {
	Train, Test []byte
	// Digest changes with the text.
	Digest string
}

// LoadText reads a text to train on, and holds out its end.
func LoadText(path string) (*Text, error) {
	text, err := ReadText(path)
	if err != nil {
		return nil, err
	}
	if len(text) < minText {
		return nil, inFile(path, fmt.Errorf("it has %d bytes, but training needs at least %d", len(text), minText))
	}
	cut, digest := len(text)-len(text)/textHeldOut, sha256.Sum256(text)
	// The first held-out byte is predicted from the last one trained on.
	return &Text{text[:cut], text[cut-1:], hex.EncodeToString(digest[:])}, nil
}

// ReadText reads a whole text file, gzipped or not.
func ReadText(path string) (text []byte, err error) {
	defer func() { err = inFile(path, err) }()
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	tooLong := fmt.Errorf("it is past the limit of %s for a text", byteCount(maxText))
	if info.Size() > maxText {
		return nil, tooLong
	}
	r, err := unpack(file)
	if err != nil {
		return nil, err
	}
	var whole bytes.Buffer
	whole.Grow(int(info.Size()) + 2*bytes.MinRead)
	for decoded := asText(r); ; {
		start := whole.Len()
		_, err := io.CopyN(&whole, decoded, 1<<20)
		if zero := bytes.IndexByte(whole.Bytes()[start:], 0); zero >= 0 {
			return nil, fmt.Errorf("byte %d is zero, so it is not a text file", start+zero+1)
		}
		switch {
		case int64(whole.Len()) > maxText:
			return nil, tooLong
		case errors.Is(err, io.EOF):
			return whole.Bytes(), nil
		case err != nil:
			return nil, err
		}
	}
}
