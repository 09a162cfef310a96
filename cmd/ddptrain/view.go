package main

import (
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

// lineInterval is the time between lines of progress off a terminal.
const lineInterval = 5 * time.Second

// view shows a training run.
type view interface {
	trainer.Observer
	// clear removes what is only there while the run lasts.
	clear()
	finished(*trainer.Result) error
}

func (t *trainFlags) newView(group *allreduce.Group) view {
	switch {
	case group.Rank() > 0:
		return silentView{}
	case t.json:
		return &jsonView{pacer: pacer{time.Now()}}
	}
	return &textView{data: t.dataName(), pacer: pacer{time.Now()}}
}

type pacer struct{ last time.Time }

func (p *pacer) due() bool {
	if time.Since(p.last) < lineInterval {
		return false
	}
	p.last = time.Now()
	return true
}

type silentView struct{}

func (silentView) Started(trainer.Start)          {}
func (silentView) Stepped(trainer.Progress)       {}
func (silentView) EpochEnded(trainer.Epoch)       {}
func (silentView) clear()                         {}
func (silentView) finished(*trainer.Result) error { return nil }

type textView struct {
	pacer
	data  string
	start trainer.Start
	bar   *progressbar.ProgressBar // nil off a terminal
}

func count(n int) string { return humanize.Comma(int64(n)) }

func (v *textView) Started(s trainer.Start) {
	v.start = s
	ranks := "1 rank"
	if s.World > 1 {
		ranks = fmt.Sprintf("%d ranks over %s", s.World, s.Transport)
	}
	fmt.Printf("Training %s (%s parameters) on %s: %s samples, %s held out; %s.\n\n%s\n\n",
		s.Recipe.Model, count(s.Params), v.data, count(s.TrainSamples), count(s.TestSamples), ranks, strings.TrimRight(s.Plan.String(), "\n"))
	if isTerminal(os.Stdout) && s.Step < s.LastStep {
		// The bar is short, so that the line fits 80 columns.
		v.bar = progressbar.NewOptions(s.LastStep, progressbar.OptionSetWriter(os.Stdout), progressbar.OptionSetWidth(8),
			progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false), progressbar.OptionClearOnFinish())
	}
}

func (v *textView) Stepped(p trainer.Progress) {
	text := fmt.Sprintf("loss %.3f, %s, %v left", p.Loss, speed(p), p.Left.Round(time.Second))
	if v.bar != nil {
		v.bar.Describe(text)
		_ = v.bar.Set(p.Step) // finished reports an output that has failed
	} else if v.due() {
		fmt.Printf("step %d/%d: %s\n", p.Step, v.start.LastStep, text)
	}
}

func speed(p trainer.Progress) string {
	text := count(int(p.SamplesPerSecond)) + " samples/s"
	if share, communicated := trainer.Hidden(p.Stats); communicated {
		text += fmt.Sprintf(", comm %.0f%% hidden", 100*share)
	}
	return text
}

func (v *textView) EpochEnded(e trainer.Epoch) {
	v.clear()
	fmt.Printf("epoch %d/%d: loss %.4f, held-out loss %.4f, accuracy %.4f\n", e.Number, v.start.Recipe.Epochs, e.Loss, e.TestLoss, e.TestAccuracy)
}

func (v *textView) clear() {
	if v.bar != nil {
		_ = v.bar.Clear()
	}
}

func (v *textView) finished(r *trainer.Result) error {
	if r.Sample != "" {
		fmt.Printf("\nSample:\n%s\n", r.Sample)
	}
	if r.Step < r.LastStep {
		fmt.Printf("\n%s steps in %v: %s.", count(r.LastStep-r.Step), r.Elapsed.Round(10*time.Millisecond), speed(r.Final))
	}
	_, err := fmt.Printf("\nWeights at step %d: sha256 %s\nHeld-out accuracy %.4f, loss %.4f.\n", r.Last.Steps, r.WeightsSHA256, r.Last.TestAccuracy, r.Last.TestLoss)
	return err
}

// jsonView leaves errors of output to the last line, which would fail too.
type jsonView struct {
	silentView
	pacer
}

type jsonSpeed struct {
	SamplesPerSecond float64  `json:"samples_per_s"`
	CommHidden       *float64 `json:"comm_hidden,omitempty"`
}

func speedFields(p trainer.Progress) jsonSpeed {
	fields := jsonSpeed{SamplesPerSecond: math.Round(p.SamplesPerSecond)}
	if share, communicated := trainer.Hidden(p.Stats); communicated {
		fields.CommHidden = &share
	}
	return fields
}

func (v *jsonView) Stepped(p trainer.Progress) {
	if !v.due() {
		return
	}
	_ = printJSON(struct {
		Event       string  `json:"event"`
		Epoch       int     `json:"epoch"`
		Steps       int     `json:"steps"`
		Loss        float64 `json:"loss"`
		SecondsLeft float64 `json:"seconds_left"`
		jsonSpeed
	}{"progress", p.Epoch, p.Step, p.Loss, math.Round(p.Left.Seconds()), speedFields(p)})
}

func (v *jsonView) EpochEnded(e trainer.Epoch) {
	_ = printJSON(struct {
		Event string `json:"event"`
		trainer.Epoch
	}{"epoch", e})
}

func (v *jsonView) finished(r *trainer.Result) error {
	return printJSON(struct {
		Event     string `json:"event"`
		Model     string `json:"model"`
		Params    int    `json:"params"`
		World     int    `json:"world"`
		Transport string `json:"transport"`
		Buckets   int    `json:"buckets"`
		trainer.Epoch
		Seconds float64 `json:"seconds"`
		jsonSpeed
		WeightsSHA256 string `json:"weights_sha256"`
		Sample        string `json:"sample,omitempty"`
	}{
		"result", r.Recipe.Model, r.Params, r.World, r.Transport, len(r.Plan.Buckets), r.Last,
		r.Elapsed.Round(time.Millisecond).Seconds(), speedFields(r.Final), r.WeightsSHA256, r.Sample,
	})
}
