package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// depthwise runs a depthwise convolution or one of its gradients. All three
// pair the pixels that one tap reads along a row with that row's results and
// the tap's weights, channel by channel. They differ in which of those three
// receives the product of the other two.
type depthwise struct {
	base
	op               program.Op
	mode             program.Mode
	y, x             axis
	images, channels int
	pixel            int    // bytes
	columns          []span // by horizontal tap, the positions at which it reads no padding
	image, result    *operand
	mulAdd           vec.Kernel
	tasks            int

	shared layout
	// sums holds the filter by tap and channel or, for its gradient, one such for each task.
	sums   partialSums
	memory []byte // the shared memory of the current launch
}

func newDepthwise(b base, instr *program.Instr) *depthwise {
	k := &depthwise{base: b, op: instr.Op, mode: instr.Out[0].Mode, mulAdd: b.vectors.Kernel(vec.MulAdd, 0)}
	var image, result program.Operand
	switch instr.Op {
	case program.Depthwise:
		image, result, k.image, k.result = instr.In[0], instr.Out[0], &b.in[0], &b.out[0]
	case program.DepthwiseImageGrad:
		image, result, k.image, k.result = instr.Out[0], instr.In[0], &b.out[0], &b.in[0]
	default:
		image, result, k.image, k.result = instr.In[0], instr.In[1], &b.in[0], &b.in[1]
	}
	k.images, k.channels, k.pixel = image.Shape[0], image.Shape[3], image.Shape[3]*b.size
	k.y = windowAxis(instr.Window, 0, image.Shape[1], result.Shape[1])
	k.x = windowAxis(instr.Window, 1, image.Shape[2], result.Shape[2])
	for tap := range k.x.taps {
		k.columns = append(k.columns, k.x.inside(tap))
	}
	if k.op == program.DepthwiseFilterGrad {
		k.sums = newPartialSums(&k.shared, k.images*k.y.positions, k.taps()*k.pixel)
		k.tasks = k.sums.groups
	} else {
		k.sums = newPartialSums(&k.shared, 1, k.taps()*k.pixel)
		k.tasks = b.tasksFor(result.Count() * k.taps())
	}
	return k
}

// inside returns the positions at which a tap reads the source, not its padding.
func (a axis) inside(tap int) span {
	first := a.origin + tap*a.gap
	return span{prim.CeilDiv(max(-first, 0), a.stride), min(prim.CeilDiv(max(a.source-first, 0), a.stride), a.positions)}
}

func (k *depthwise) taps() int { return k.y.taps * k.x.taps }

func (k *depthwise) Launch(step *program.Step) {
	k.locate()
	k.memory = k.pool.Shared(int(k.shared))
	byTap := vec.View{At: k.sums.at(k.memory), RowStep: k.size, ColStep: k.pixel}
	filter := vec.View{RowStep: k.taps() * k.size, ColStep: k.size}
	if k.op == program.DepthwiseFilterGrad {
		k.pool.Run(k.tasks, k)
		k.sums.total(&k.base, k.memory, 0, k.sums.bytes)
		filter.At = k.out[0].at
		k.vectors.Move(filter, byTap, k.channels, k.taps(), step.Adds(k.mode))
	} else {
		filter.At = k.in[1].at
		k.vectors.Move(byTap, filter, k.channels, k.taps(), false)
		k.pool.Run(k.tasks, k)
	}
	k.memory = nil
}

// Do takes some rows of the operand that is written or, for the filter's gradient, of the result.
func (k *depthwise) Do(task, _ int) {
	weights := k.sums.at(k.memory)
	switch k.op {
	case program.DepthwiseImageGrad:
		k.imageRows(task, weights)
		return
	case program.DepthwiseFilterGrad:
		weights = k.sums.group(k.memory, task)
		clear(bytesAt(weights, 0, k.sums.bytes))
	}
	first, end := share(k.images*k.y.positions, 1, task, k.tasks)
	for row := first; row < end; row++ {
		if k.op == program.Depthwise {
			clear(bytesAt(k.result.at, row*k.x.positions*k.pixel, k.x.positions*k.pixel))
		}
		for tap := range k.y.taps {
			y := k.y.origin + row%k.y.positions*k.y.stride + tap*k.y.gap
			if 0 <= y && y < k.y.source {
				k.pair(row/k.y.positions*k.y.source+y, row, tap, weights)
			}
		}
	}
}

func (k *depthwise) imageRows(task int, weights unsafe.Pointer) {
	first, end := share(k.images*k.y.source, 1, task, k.tasks)
	for row := first; row < end; row++ {
		clear(bytesAt(k.image.at, row*k.x.source*k.pixel, k.x.source*k.pixel))
		for tap := range k.y.taps {
			reach := row%k.y.source - k.y.origin - tap*k.y.gap
			if reach >= 0 && reach%k.y.stride == 0 && reach/k.y.stride < k.y.positions {
				k.pair(row, row/k.y.source*k.y.positions+reach/k.y.stride, tap, weights)
			}
		}
	}
}

// pair applies one row of taps to a row of the image and a row of the result.
func (k *depthwise) pair(imageRow, resultRow, tapRow int, filter unsafe.Pointer) {
	for tap, columns := range k.columns {
		if columns.len() <= 0 {
			continue
		}
		x := k.x.origin + columns.start*k.x.stride + tap*k.x.gap
		image := vec.Tile{At: unsafe.Add(k.image.at, (imageRow*k.x.source+x)*k.pixel), Step: k.x.stride * k.pixel}
		result := vec.Tile{At: unsafe.Add(k.result.at, (resultRow*k.x.positions+columns.start)*k.pixel), Step: k.pixel}
		weights := vec.Tile{At: unsafe.Add(filter, (tapRow*k.x.taps+tap)*k.pixel)}
		switch k.op {
		case program.Depthwise:
			k.mulAdd(result, image, weights, result, columns.len(), k.channels)
		case program.DepthwiseImageGrad:
			k.mulAdd(image, result, weights, image, columns.len(), k.channels)
		default:
			k.mulAdd(weights, image, result, weights, columns.len(), k.channels)
		}
	}
}
