package models

import (
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp/nn"
)

// mobilenet has a stem of Width channels and Depth of MobileNetV2's blocks.
// Blocks 0, 2, 4... halve the image, and add half the stem's channels.
func mobilenet(l *layers) *G.Node {
	x := must(nn.ReLU6(l.convolveAndNormalize("stem", l.input(l.Sample...), l.Width, 3, 2, 1)))
	for i := range l.Depth {
		x = l.block(x, func(x *G.Node) *G.Node {
			name, wide, stride := fmt.Sprint("block", i), 6*x.Shape()[1], 2-i%2
			h := must(nn.ReLU6(l.convolveAndNormalize(name+".widen", x, wide, 1, 1, 1)))
			h = must(nn.ReLU6(l.convolveAndNormalize(name+".depthwise", h, wide, 3, stride, wide)))
			h = l.convolveAndNormalize(name+".narrow", h, l.Width+(1+i/2)*l.Width/2, 1, 1, 1)
			if stride == 1 {
				return add(x, h)
			}
			return h
		})
	}
	return l.linear("head", must(nn.GlobalAvgPool2D(x)), l.Classes, true)
}

func (l *layers) convolveAndNormalize(name string, x *G.Node, out, side, stride, groups int) *G.Node {
	in := x.Shape()[1] / groups
	weight := l.uniform(name+".conv.weight", in*side*side, out, in, side, side)
	x = must(nn.Conv2D(x, weight, nil, nn.ConvOptions{Stride: [2]int{stride, stride}, Padding: [2]int{side / 2, side / 2}, Groups: groups}))
	gain, bias := l.params.Ones(name+".norm.weight", 1, out, 1, 1), l.params.Zeros(name+".norm.bias", 1, out, 1, 1)
	return l.batchNorm(x, gain, bias)
}
