package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// pooling gives each task whole images, so that overlapping windows add to a
// gradient in one order.
type pooling struct {
	base
	kind             spatial.Pooling
	y, x             axis
	images, channels int
	tasks            int
	// An image that the op lacks is given as the one that it has.
	image, imageGrad, pooled *operand
}

func newPooling(b base, instr *program.Instr) *pooling {
	k := &pooling{base: b}
	var image, pooled program.Operand
	switch instr.Op {
	case program.MaxPoolGrad:
		k.kind, image, pooled = spatial.MaxGrad, instr.In[0], instr.In[1]
		k.image, k.imageGrad, k.pooled = &b.in[0], &b.out[0], &b.in[1]
	case program.AvgPoolGrad:
		k.kind, image, pooled = spatial.AvgGrad, instr.Out[0], instr.In[0]
		k.image, k.imageGrad, k.pooled = &b.out[0], &b.out[0], &b.in[0]
	default:
		k.kind, image, pooled = spatial.Max, instr.In[0], instr.Out[0]
		k.image, k.imageGrad, k.pooled = &b.in[0], &b.in[0], &b.out[0]
		if instr.Op == program.AvgPool {
			k.kind = spatial.Avg
		}
	}
	k.images, k.channels = image.Shape[0], image.Shape[3]
	k.y = windowAxis(instr.Window, 0, image.Shape[1], pooled.Shape[1])
	k.x = windowAxis(instr.Window, 1, image.Shape[2], pooled.Shape[2])
	k.tasks = min(b.tasksFor(4*image.Count()), k.images)
	return k
}

func (k *pooling) scratchBytes() int { return k.y.taps * k.x.taps * intSize }

func (k *pooling) Launch(*program.Step) {
	k.locate()
	k.run(k.tasks, k.scratchBytes(), k)
}

// clip returns the part of the source that the window at a position covers.
func (a axis) clip(position int) (start, end int) {
	start = a.origin + position*a.stride
	return max(start, 0), min(start+a.taps, a.source)
}

func (k *pooling) Do(task, worker int) {
	first, end := share(k.images, 1, task, k.tasks)
	table := prim.As[int](k.pool.Scratch(worker, k.scratchBytes()))
	rowBytes := k.x.source * k.channels * k.size
	for image := first; image < end; image++ {
		cleared := 0
		for y := range k.y.positions {
			top, bottom := k.y.clip(y)
			// Rows are cleared just before their first use, and so are still in L1 for it.
			if k.kind == spatial.MaxGrad || k.kind == spatial.AvgGrad {
				upTo := bottom
				if y == k.y.positions-1 {
					upTo = k.y.source
				}
				if upTo > cleared {
					clear(bytesAt(k.imageGrad.at, (image*k.y.source+cleared)*rowBytes, (upTo-cleared)*rowBytes))
					cleared = upTo
				}
			}
			k.poolRow(table, (image*k.y.source+top)*rowBytes, bottom-top, image*k.y.positions+y)
		}
	}
}

// poolRow does one row of windows, which cover height rows from an offset on.
func (k *pooling) poolRow(table []int, offset, height, pooledRow int) {
	pixel := k.channels * k.size
	w := spatial.Windows{Step: k.x.stride * pixel, Channels: k.channels, Area: k.y.taps * k.x.taps}
	for x := 0; x < k.x.positions; x += w.Count {
		left, right := k.x.clip(x)
		w.Count = 1
		if right-left == k.x.taps {
			w.Count = min((k.x.source-right)/k.x.stride+1, k.x.positions-x)
		}
		w.Taps = table[:0]
		for i := range height {
			for j := range right - left {
				w.Taps = append(w.Taps, (i*k.x.source+j)*pixel)
			}
		}
		w.Image, w.ImageGrad = unsafe.Add(k.image.at, offset+left*pixel), unsafe.Add(k.imageGrad.at, offset+left*pixel)
		w.Pooled = unsafe.Add(k.pooled.at, (pooledRow*k.x.positions+x)*pixel)
		spatial.Pool(k.level, k.dtype, k.kind, &w)
	}
}
