package trainer

// maxCurve bounds the points of the loss curve, and so a checkpoint's header.
const maxCurve = 512

// History is how a run has gone so far.
type History struct {
	Steps int `json:"steps"`
	// Epochs are the finished ones, and Current holds the samples since.
	Epochs  []Epoch `json:"epochs"`
	Current Mean    `json:"current"`
	// Curve has the mean loss of each stretch of Stride steps.
	Curve  []Mean `json:"curve"`
	Stride int    `json:"stride"`
}

// Epoch is the outcome of one pass over the training data.
type Epoch struct {
	Number int     `json:"epoch"`
	Steps  int     `json:"steps"`
	Loss   float64 `json:"loss"`
	Score
}

// Mean is a loss summed over samples.
type Mean struct {
	Sum     float64 `json:"sum"`
	Samples int     `json:"samples"`
}

// Value returns the loss of an average sample.
func (m Mean) Value() float64 { return m.Sum / float64(m.Samples) }

func (m Mean) plus(other Mean) Mean { return Mean{m.Sum + other.Sum, m.Samples + other.Samples} }

func (h *History) valid() bool {
	return h.Stride > 0 && h.Steps > 0 && h.Current.Samples >= 0 && len(h.Curve) == (h.Steps-1)/h.Stride+1 &&
		len(h.Curve) <= maxCurve && (h.Current.Samples > 0 || len(h.Epochs) > 0)
}

func (h *History) addStep(loss Mean) {
	if h.Steps == maxCurve*h.Stride {
		for i := range maxCurve / 2 {
			h.Curve[i] = h.Curve[2*i].plus(h.Curve[2*i+1])
		}
		h.Curve, h.Stride = h.Curve[:maxCurve/2], 2*h.Stride
	}
	if h.Steps%h.Stride == 0 {
		h.Curve = append(h.Curve, Mean{})
	}
	last := &h.Curve[len(h.Curve)-1]
	*last, h.Current = last.plus(loss), h.Current.plus(loss)
	h.Steps++
}

// current returns the epoch in progress, as far as it has come.
func (h *History) current(score Score) Epoch {
	return Epoch{len(h.Epochs) + 1, h.Steps, h.Current.Value(), score}
}

func (h *History) endEpoch(score Score) Epoch {
	epoch := h.current(score)
	h.Epochs, h.Current = append(h.Epochs, epoch), Mean{}
	return epoch
}
