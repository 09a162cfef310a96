package prim

import "unsafe"

// Element lists the Go types that tensor memory is viewed as.
type Element interface {
	~float32 | ~float64 | ~int64 | ~int32 | ~uint16 | ~uint8 | ~int | ~bool
}

// Bytes views elements as their memory, without copying.
func Bytes[T Element](elements []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(elements))), len(elements)*int(unsafe.Sizeof(elements[0])))
}

// As views aligned memory as elements, without copying.
func As[T Element](memory []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/int(unsafe.Sizeof(element)))
}

// Get reads element i of Float32 or Float64 memory.
func (d DType) Get(memory []byte, i int) float64 {
	if d == Float32 {
		return float64(As[float32](memory)[i])
	}
	return As[float64](memory)[i]
}

// Set writes element i of Float32 or Float64 memory.
func (d DType) Set(memory []byte, i int, x float64) {
	if d == Float32 {
		As[float32](memory)[i] = float32(x)
		return
	}
	As[float64](memory)[i] = x
}
