package checkpoint

import (
	"fmt"
	"math"
	"slices"

	"github.com/nlpodyssey/safetensors"
	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/prim"
)

func isFloat(dtype safetensors.DType) bool {
	return slices.Contains([]safetensors.DType{safetensors.F16, safetensors.BF16, safetensors.F32, safetensors.F64}, dtype)
}

func resize(buffer []byte, bytes int) []byte { return slices.Grow(buffer[:0], bytes)[:bytes] }

// convert changes the float type of the elements from offset on, rounding to
// nearest even. A finite value that is too large for the new type is an error.
func convert(dst []byte, to safetensors.DType, src []byte, from safetensors.DType, offset int) error {
	const block = 512
	var wide, back [block]float64
	count := len(src) / int(from.Size())
	for done := 0; done < count; done += block {
		n, out := min(block, count-done), dst[done*int(to.Size()):]
		widen(wide[:n], src[done*int(from.Size()):], from)
		narrow(out, to, wide[:n])
		if to.Size() > from.Size() {
			continue
		}
		widen(back[:n], out, to)
		for i, x := range wide[:n] {
			if math.IsInf(back[i], 0) && !math.IsInf(x, 0) {
				return fmt.Errorf("element %d is %v, which is too large for %v", offset+done+i, x, to)
			}
		}
	}
	return nil
}

func widen(dst []float64, src []byte, from safetensors.DType) {
	switch from {
	case safetensors.F16:
		for i, bits := range prim.As[uint16](src)[:len(dst)] {
			dst[i] = float64(float16.Frombits(bits).Float32())
		}
	case safetensors.BF16:
		for i, bits := range prim.As[uint16](src)[:len(dst)] {
			dst[i] = float64(math.Float32frombits(uint32(bits) << 16))
		}
	case safetensors.F32:
		for i, x := range prim.As[float32](src)[:len(dst)] {
			dst[i] = float64(x)
		}
	default:
		copy(dst, prim.As[float64](src))
	}
}

func narrow(dst []byte, to safetensors.DType, src []float64) {
	switch to {
	case safetensors.F16:
		out := prim.As[uint16](dst)
		for i, x := range src {
			out[i] = float16.Fromfloat32(float32(x)).Bits()
		}
	case safetensors.BF16:
		out := prim.As[uint16](dst)
		for i, x := range src {
			bits := math.Float32bits(float32(x))
			out[i] = uint16((bits + 0x7fff + bits>>16&1) >> 16)
		}
	case safetensors.F32:
		out := prim.As[float32](dst)
		for i, x := range src {
			out[i] = float32(x)
		}
	default:
		copy(prim.As[float64](dst), src)
	}
}

// transposed returns the transpose of a matrix whose elements have any size.
func transposed(matrix []byte, rows, columns int) []byte {
	out := make([]byte, len(matrix))
	switch len(matrix) / (rows * columns) {
	case 1:
		transpose(out, matrix, rows, columns)
	case 2:
		transpose(prim.As[uint16](out), prim.As[uint16](matrix), rows, columns)
	case 4:
		transpose(prim.As[int32](out), prim.As[int32](matrix), rows, columns)
	default:
		transpose(prim.As[int64](out), prim.As[int64](matrix), rows, columns)
	}
	return out
}

// transpose goes by bands of rows, so that it writes whole cache lines.
func transpose[T prim.Element](dst, src []T, rows, columns int) {
	const band = 32
	for top := 0; top < rows; top += band {
		for column := range columns {
			for row := top; row < min(top+band, rows); row++ {
				dst[column*rows+row] = src[row*columns+column]
			}
		}
	}
}
