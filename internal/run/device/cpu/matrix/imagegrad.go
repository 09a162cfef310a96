package matrix

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// imageGrad splits the image into phases: the pixels that are alike modulo the
// stride, and so lie under the same taps. The gradient of each is a correlation
// of the result's gradient with those taps, mirrored.
type imageGrad struct {
	base
	phases []device.Kernel
	gaps   bool // some phases lie under no tap
}

// phase is one direction of a phase.
type phase struct {
	axis
	pixel             int // the first one
	firstTap, tapStep int // in the filter
}

// phases returns the phases of one direction that lie under some tap.
func phases(w prim.Window, direction, pixels, results int) (found []phase, gaps bool) {
	stride, dilation := w.Stride[direction], w.Dilation[direction]
	for pixel := range min(stride, pixels) {
		p := phase{pixel: pixel, tapStep: 1, axis: axis{source: results, positions: prim.CeilDiv(pixels-pixel, stride), stride: 1}}
		for tap := range w.Size[direction] {
			reach := pixel + w.Pad[direction] - tap*dilation
			if reach%stride != 0 {
				continue
			}
			p.taps++
			switch p.taps {
			case 1:
				p.firstTap = tap
			case 2:
				p.tapStep, p.gap = tap-p.firstTap, p.origin-reach/stride
			}
			p.origin = reach / stride
		}
		if p.taps == 0 {
			gaps = true
			continue
		}
		found = append(found, p)
	}
	return found, gaps
}

func newImageGrad(b base, instr *program.Instr) device.Kernel {
	grad, image, w := instr.In[0].Shape, instr.Out[0].Shape, instr.Window
	ys, yGaps := phases(w, 0, image[1], grad[1])
	xs, xGaps := phases(w, 1, image[2], grad[2])
	k := &imageGrad{base: b, gaps: yGaps || xGaps}
	pixel, filterRow := image[3]*b.size, w.Size[1]*b.size
	for _, y := range ys {
		for _, x := range xs {
			c := correlation{y: y.axis, x: x.axis, images: grad[0], channels: grad[3], outputs: image[3], mirrored: true}
			c.filter.first = y.firstTap*filterRow + x.firstTap*b.size
			c.filter.y, c.filter.x = y.tapStep*filterRow, x.tapStep*b.size
			c.filter.output = w.Size[0] * filterRow
			c.filter.source = image[3] * c.filter.output
			c.result.first = (y.pixel*image[2] + x.pixel) * pixel
			c.result.y, c.result.x = w.Stride[0]*image[2]*pixel, w.Stride[1]*pixel
			c.result.image = image[1] * image[2] * pixel
			k.phases = append(k.phases, c.kernel(b))
		}
	}
	return k
}

func (k *imageGrad) Launch(step *program.Step) {
	if k.gaps {
		k.locate()
		clear(bytesAt(k.out[0].at, 0, k.out[0].bytes))
	}
	for _, phase := range k.phases {
		phase.Launch(step)
	}
}
