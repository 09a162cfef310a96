// Package prim holds the vocabulary that the IR, lowered programs and devices
// share: element types, scalar functions, window geometry, random draws and
// update rules. Its Go functions define what every device must compute.
package prim

// DType is the element type of a tensor.
type DType uint8

// Arithmetic happens in Float32 and Float64. The half types exist only on the
// wire, Int64 holds indices, and the rest only pass between fallback ops.
const (
	Float32 DType = iota
	Float64
	Float16
	BFloat16
	Int64
	Int32
	Byte
)

var dtypes = [...]struct {
	name string
	size int
}{
	Float32: {"f32", 4}, Float64: {"f64", 8}, Float16: {"f16", 2}, BFloat16: {"bf16", 2},
	Int64: {"i64", 8}, Int32: {"i32", 4}, Byte: {"u8", 1},
}

// Size returns the bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether arithmetic is done in this type.
func (d DType) IsFloat() bool { return d == Float32 || d == Float64 }

func (d DType) String() string { return dtypes[d].name }
