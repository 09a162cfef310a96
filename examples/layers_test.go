package examples

import (
	"strings"
	"testing"
)

func TestEncoderLearns(t *testing.T) {
	text := output(t, "go", "run", "./nn")
	if loss := numbersAfter(t, "step 300 loss", text)[0]; loss > 0.05 { // guessing gives 0.69
		t.Errorf("did not learn:\n%s", text)
	}
}

func TestServedModelRecitesItsLine(t *testing.T) {
	text := output(t, "go", "run", "./serve")
	recited := strings.Count(strings.ReplaceAll(text, "|", ""), "all ranks start the same collectives in the same order.\n")
	if recited != 3 || numbersAfter(t, "loss", text)[0] > 0.05 {
		t.Errorf("it printed:\n%s", text)
	}
}
