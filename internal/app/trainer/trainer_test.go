package trainer

import (
	"math"
	"testing"
)

func TestTheCurveThinsWithoutLosingSteps(t *testing.T) {
	h := History{Stride: 1}
	for step := range 5000 {
		if h.addStep(Mean{float64(step), 1}); !h.valid() {
			t.Fatalf("after %d steps, %d points at stride %d", h.Steps, len(h.Curve), h.Stride)
		}
	}
	for i, point := range h.Curve {
		first, last := i*h.Stride, min((i+1)*h.Stride, h.Steps)-1
		if want := float64(first+last) / 2; point.Value() != want {
			t.Fatalf("point %d is %v, want %v", i, point.Value(), want)
		}
	}
}

func TestWindowsPredictEveryByteOnce(t *testing.T) {
	const text, length = "abcdefghijklm", 4
	for end := 2; end <= len(text); end++ {
		w, predicted := windows[byte]{text: []byte(text[:end]), length: length}, ""
		for sample := range w.Len() {
			predicted += string(w.answers(sample))
		}
		if predicted != text[1:end] {
			t.Errorf("of %q, %q is predicted", text[:end], predicted)
		}
		w.full = true
		if end > length {
			if class := w.answers(w.Len() - 1)[length-1]; class != text[end-1] {
				t.Errorf("the last full window of %q ends with %q", text[:end], rune(class))
			}
		}
	}
}

func TestSoftmaxOfLargeScores(t *testing.T) {
	best, logTotal := softmax([]float32{-1e30, 1000, 1000})
	if best != 1 || math.Abs(logTotal-1000-math.Ln2) > 1e-9 {
		t.Errorf("got %d and %v", best, logTotal)
	}
}

func TestLabelsAreNeverFormulas(t *testing.T) {
	for label, want := range map[string]string{
		"oak": "oak", "-1": "-1", "a=b": "a=b", "=1+1": "'=1+1", "-1+2": "'-1+2", "+A1": "'+A1", "@SUM(A1)": "'@SUM(A1)", "-inf": "'-inf",
	} {
		if got := asText(label); got != want {
			t.Errorf("%q is written as %q, want %q", label, got, want)
		}
	}
}
