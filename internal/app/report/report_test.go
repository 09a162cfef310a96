package report

import (
	"image/color"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

func TestUsersTextStaysText(t *testing.T) {
	const markup = "</text></svg><script>"
	score := trainer.Score{Accuracy: &trainer.Accuracy{}}
	result := &trainer.Result{
		Last:    trainer.Epoch{Score: score},
		Start:   trainer.Start{Baseline: score, Plan: &ddp.Plan{Buckets: []ddp.Bucket{{Params: []string{markup}}}}},
		History: trainer.History{Steps: 1, Stride: 1, Current: trainer.Mean{Samples: 1}, Curve: []trainer.Mean{{Samples: 1}}},
		Final:   trainer.Progress{Stats: ddp.Stats{Timeline: []ddp.Span{{Name: markup, Comm: true, Subgraph: -1, End: time.Millisecond}}}},
		Sample:  markup,
	}
	page, err := Page(result, markup)
	if err != nil {
		t.Fatal(err)
	}
	// The title, the heading, the sample, the timeline and the bucket.
	if html := string(page); strings.Contains(html, "<script") || strings.Count(html, "&lt;script&gt;") != 5 {
		t.Errorf("got:\n%s", html)
	}
}

func TestASubgraphHasOneColourInBothLanes(t *testing.T) {
	spans := []ddp.Span{
		{Name: "forward", Subgraph: -1},
		{Name: "backward 1", Subgraph: 1},
		{Name: "backward 0", Subgraph: 0},
		{Name: "all-reduce bucket 0", Comm: true, Subgraph: 1},
		{Name: "update", Subgraph: -1},
	}
	var fills []color.Color
	for i := range spans {
		spans[i].Start, spans[i].End = time.Duration(i)*time.Millisecond, time.Duration(i+1)*time.Millisecond
		fill, _ := look(spans[i])
		fills = append(fills, fill)
	}
	if fills[3] != fills[1] || len(slices.Compact(slices.Delete(fills, 3, 4))) != 4 {
		t.Errorf("the colours are %v", fills)
	}
	svg, err := Timeline("a step", spans)
	for _, label := range []string{"forward", "backward 1", "backward 0", "all-reduce 1", "update"} {
		if err != nil || !strings.Contains(string(svg), ">"+label+"<") {
			t.Errorf("%q is not drawn (%v)", label, err)
		}
	}
}

func TestTicksAreRound(t *testing.T) {
	for bounds, want := range map[[2]float64][]string{
		{0.007, 2.3}: {"0.5", "1", "1.5", "2"},
		{0, 60}:      {"0", "10", "20", "30", "40", "50", "60"},
		{0.05, 0.61}: {"0.1", "0.2", "0.3", "0.4", "0.5", "0.6"},
		{81.7, 97.8}: {"85", "90", "95"},
	} {
		var got []string
		for _, tick := range roundTicks(bounds[0], bounds[1]) {
			got = append(got, tick.Label)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("from %v: %s", bounds, diff)
		}
	}
}
