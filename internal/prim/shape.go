package prim

// Count returns the number of elements in a shape; a scalar has one.
func Count(shape []int) int {
	n := 1
	for _, size := range shape {
		n *= size
	}
	return n
}

// RowMajor returns the strides, in elements, of a contiguous tensor.
func RowMajor(shape []int) []int {
	strides := make([]int, len(shape))
	stride := 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		strides[axis] = stride
		stride *= shape[axis]
	}
	return strides
}

// RoundUp returns the least multiple of unit that is at least n.
func RoundUp(n, unit int) int { return CeilDiv(n, unit) * unit }

// CeilDiv returns how many units it takes to hold n.
func CeilDiv(n, unit int) int { return (n + unit - 1) / unit }

// EvenPart returns the multiple of unit that cuts n into as few parts as limit
// does, but of nearly equal size. The limit is a multiple of unit.
func EvenPart(n, limit, unit int) int { return RoundUp(CeilDiv(n, CeilDiv(n, limit)), unit) }
