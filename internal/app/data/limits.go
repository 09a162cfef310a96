package data

import (
	"fmt"

	"github.com/dustin/go-humanize"
)

// The limits that docs/data.md states.
const (
	maxSamples  = 500_000_000
	maxFeatures = 1 << 20
	// Each column has a name and a scaling, which must fit in a checkpoint's header.
	maxColumns = 250_000
	maxClasses = 1 << 16
	// A column of text with more different values is free text.
	maxCategories = 256
	maxLabel      = 1 << 10
	maxBytes      = 64 << 30
	maxText       = 4 << 30
	maxRecord     = 32 << 20

	// Compressed data may expand maxRatio times, or to freeExpansion if that is more.
	maxRatio      = 250
	freeExpansion = 64 << 20
)

func byteCount(n uint64) string { return humanize.IBytes(n) }

func sampleSize(shape []int) (int, error) {
	size := 1
	for _, side := range shape {
		if side < 1 || side > maxFeatures/size {
			return 0, fmt.Errorf("a sample has shape %v, but must have from 1 to %d values", shape, maxFeatures)
		}
		size *= side
	}
	return size, nil
}

func checkExpansion(packed, unpacked uint64) error {
	if unpacked > freeExpansion && unpacked/maxRatio > packed {
		return fmt.Errorf("it expands to more than %d times its size, past the limit for compressed files: if it is real data, unpack it first", maxRatio)
	}
	return nil
}
