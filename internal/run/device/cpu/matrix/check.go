package matrix

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/program"
)

// signature spells each operand's shape, a letter for each dimension. A leading
// * stands for the batch dimensions, h and w for the window's size.
type signature struct {
	in, out  string
	optional int // inputs at the end that may be left out
}

var signatures = map[program.Op]signature{
	program.MatMul:              {"*MK *KN N", "*MN", 1},
	program.Conv:                {"NHWC FChw F", "NYXF", 1},
	program.ConvImageGrad:       {"NYXF FChw", "NHWC", 0},
	program.ConvFilterGrad:      {"NHWC NYXF", "FChw", 0},
	program.MaxPool:             {"NHWC", "NYXC", 0},
	program.MaxPoolGrad:         {"NHWC NYXC", "NHWC", 0},
	program.AvgPool:             {"NHWC", "NYXC", 0},
	program.AvgPoolGrad:         {"NYXC", "NHWC", 0},
	program.Depthwise:           {"NHWC C1hw", "NYXC", 0},
	program.DepthwiseImageGrad:  {"NYXC C1hw", "NHWC", 0},
	program.DepthwiseFilterGrad: {"NHWC NYXC", "C1hw", 0},
}

// signatureOf adds attention, whose operands depend on its settings. A scalar is spelled -.
func signatureOf(instr *program.Instr) (signature, bool) {
	in := "BHTD BGSD BGSE" + strings.Repeat(" BHTS", instr.Attention.Masks)
	if instr.Attention.Causal {
		in += " -"
	}
	switch instr.Op {
	case program.Attention:
		return signature{in: in, out: "BHTE"}, true
	case program.AttentionGrad:
		return signature{in: in + " BHTE", out: "BHTD BHSD BHSE"}, true
	}
	sig, ok := signatures[instr.Op]
	return sig, ok
}

// check refuses an instruction that breaks its op's contract, since the
// kernels would read or write outside its operands.
func check(instr *program.Instr, args int) error {
	sig, ok := signatureOf(instr)
	if !ok {
		return errors.New("not a matrix op")
	}
	in, out := strings.Fields(sig.in), strings.Fields(sig.out)
	if len(instr.In) > len(in) || len(instr.In) < len(in)-sig.optional || len(instr.Out) != len(out) || args != len(instr.In)+len(out) {
		return fmt.Errorf("%d inputs, %d outputs and %d addresses do not fit %s -> %s", len(instr.In), len(instr.Out), args, sig.in, sig.out)
	}
	var sizes [128]int
	sizes['1'], sizes['h'], sizes['w'] = 1, instr.Window.Size[0], instr.Window.Size[1]
	batch := instr.Out[0].Shape[:max(len(instr.Out[0].Shape)-2, 0)]
	spellings := append(in[:len(instr.In)], out...)
	for i, view := range slices.Concat(instr.In, instr.Out) {
		if !view.DType().IsFloat() || view.DType() != instr.Out[0].DType() {
			return fmt.Errorf("operand %d is %v, but all must be f32 or all f64", i, view.DType())
		}
		if !matches(view.Shape, spellings[i], batch, &sizes) {
			return fmt.Errorf("operand %d has the shape %v, which does not fit %s -> %s", i, view.Shape, sig.in, sig.out)
		}
		if len(view.Strides) != len(view.Shape) || !readable(instr, view, i >= len(instr.In)) {
			return fmt.Errorf("operand %d, of shape %v, may not have the strides %v", i, view.Shape, view.Strides)
		}
	}
	mayAdd := instr.Op == program.ConvFilterGrad || instr.Op == program.DepthwiseFilterGrad ||
		instr.Op == program.MatMul && len(instr.In) == 2 && !instr.ReLU
	if !mayAdd && slices.ContainsFunc(instr.Out, func(o program.Operand) bool { return o.Mode != program.Overwrite }) {
		return errors.New("its outputs can only be overwritten")
	}
	if instr.Attention.Gated && instr.Attention.Masks < 2 {
		return errors.New("a gate needs a mask after it")
	}
	if sizes['G'] > 0 && sizes['H']%sizes['G'] != 0 {
		return fmt.Errorf("%d heads do not divide into %d groups", sizes['H'], sizes['G'])
	}
	if sizes['Y'] == 0 {
		return nil
	}
	pooling := program.MaxPool <= instr.Op && instr.Op <= program.AvgPoolGrad
	return checkWindow(instr, pooling, [2]int{sizes['H'], sizes['W']}, [2]int{sizes['Y'], sizes['X']})
}

// matches compares a shape with its spelling, and learns the sizes of new letters.
func matches(shape []int, spelling string, batch []int, sizes *[128]int) bool {
	if slices.ContainsFunc(shape, func(size int) bool { return size < 1 }) {
		return false
	}
	letters, batched := strings.CutPrefix(strings.TrimPrefix(spelling, "-"), "*")
	if batched {
		if len(shape) < len(batch) || !slices.Equal(shape[:len(batch)], batch) {
			return false
		}
		shape = shape[len(batch):]
	}
	if len(shape) != len(letters) {
		return false
	}
	for axis, letter := range letters {
		if sizes[letter] == 0 {
			sizes[letter] = shape[axis]
		}
		if sizes[letter] != shape[axis] {
			return false
		}
	}
	return true
}

// readable reports whether an operand's strides are ones that the op allows.
func readable(instr *program.Instr, view program.Operand, output bool) bool {
	last := len(view.Shape) - 1
	unit := func(axis int) bool { return view.Shape[axis] == 1 || view.Strides[axis] == 1 }
	attention := instr.Op == program.Attention || instr.Op == program.AttentionGrad
	switch {
	case last < 0:
		return true
	case slices.Min(view.Strides) < 0:
		return false
	case instr.Op == program.MatMul && last > 0 && !output:
		return unit(last) || unit(last-1)
	case instr.Op == program.MatMul, attention:
		return unit(last)
	}
	return view.IsContiguous()
}

func checkWindow(instr *program.Instr, pooling bool, in, out [2]int) error {
	w := instr.Window
	for axis := range 2 {
		if w.Size[axis] < 1 || w.Stride[axis] < 1 || !pooling && w.Dilation[axis] < 1 {
			return fmt.Errorf("the window %+v needs a size, stride and dilation of at least 1", w)
		}
		if pooling && (w.Dilation[axis] > 1 || w.Pad[axis] >= w.Size[axis] || (out[axis]-1)*w.Stride[axis]-w.Pad[axis] >= in[axis]) {
			return fmt.Errorf("the window %+v is dilated, or holds only padding somewhere", w)
		}
	}
	return nil
}
