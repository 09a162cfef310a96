package prim

// Window is the geometry of a convolution or pooling; each field holds the
// vertical figure, then the horizontal. Tap k of output position o reads input
// position o*Stride - Pad + k*Dilation. The output's size is not implied: a
// tap that falls outside the input, on either side, reads padding.
type Window struct {
	Size, Stride, Pad, Dilation [2]int
}
