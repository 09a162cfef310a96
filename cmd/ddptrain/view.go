package main

import (
	"fmt"
	"math"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/app/benchmark"
	"github.com/lockstep/lockstep/internal/app/data"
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
	size := count(s.Params) + " parameters"
	if s.Frozen > 0 {
		size += ", beside " + count(s.Frozen) + " frozen"
	}
	fmt.Printf("Training %s (%s) on %s: %s samples, %s held out; %s.\n\n%s%s\n\n",
		s.Recipe.Model, size, v.data, count(s.TrainSamples), count(s.TestSamples), ranks, columnTable(s.Uses), strings.TrimRight(s.Plan.String(), "\n"))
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
	text := humanize.Commaf(benchmark.Rate(p.SamplesPerSecond)) + " samples/s"
	if share, communicated := trainer.Hidden(p.Stats); communicated {
		text += fmt.Sprintf(", comm %.0f%% hidden", 100*share)
	}
	return text
}

func (v *textView) EpochEnded(e trainer.Epoch) {
	const mostLines = 20
	epochs := v.start.Recipe.Epochs
	if e.Number%((epochs+mostLines-1)/mostLines) != 0 && e.Number != epochs && !v.due() {
		return
	}
	v.clear()
	fmt.Printf("epoch %d/%d: loss %.4f, held-out loss %.4f, %s (baseline %s)\n", e.Number, epochs, e.Loss, e.TestLoss, describe(e.Score), describe(v.start.Baseline))
}

func describe(s trainer.Score) string {
	if s.Surprise != nil {
		return fmt.Sprintf("perplexity %.2f", s.TestPerplexity)
	}
	if s.Fit != nil {
		return fmt.Sprintf("R² %.4f, RMSE %.6g", s.TestR2, s.TestRMSE)
	}
	return fmt.Sprintf("accuracy %.4f", s.TestAccuracy)
}

// columnTable stays short for a wide table, by giving neighbours that are used
// alike one row.
func columnTable(uses []data.Use) string {
	const mostRows = 24
	if uses == nil {
		return ""
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "column\tused as\tmissing")
	for first, rows := 0, 0; first < len(uses); rows++ {
		if rows == 2*mostRows {
			fmt.Fprintf(table, "and %d more\n", len(uses)-first)
			break
		}
		use, end := uses[first], first+1
		for ; len(uses) > mostRows && end < len(uses) && uses[end].As == use.As; end++ {
			use.Gaps += uses[end].Gaps
		}
		name := printable(use.Column)
		if end > first+1 {
			name += fmt.Sprintf(" to %s (%d)", printable(uses[end-1].Column), end-first)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", name, use.As, strings.TrimPrefix(count(use.Gaps), "0"))
		first = end
	}
	_ = table.Flush() // a Builder takes any write
	return text.String() + "\n"
}

// printable shortens a name, and escapes what a terminal would obey.
func printable(name string) string {
	quoted := fmt.Sprintf("%.30q", name)
	return quoted[1 : len(quoted)-1]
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
	_, err := fmt.Printf("\nWeights at step %d: sha256 %s\nHeld-out %s, loss %.4f; the baseline, %s, has %s, loss %.4f.\n",
		r.Last.Steps, r.WeightsSHA256, describe(r.Last.Score), r.Last.TestLoss, r.BaselineName, describe(r.Baseline), r.Baseline.TestLoss)
	return err
}

// jsonView leaves errors of output to the last line, which would fail too.
type jsonView struct {
	silentView
	pacer
	baseline jsonBaseline
}

type jsonBaseline struct {
	Loss       float64  `json:"baseline_loss"`
	Accuracy   *float64 `json:"baseline_accuracy,omitempty"`
	R2         *float64 `json:"baseline_r2,omitempty"`
	RMSE       *float64 `json:"baseline_rmse,omitempty"`
	Perplexity *float64 `json:"baseline_perplexity,omitempty"`
}

func (v *jsonView) Started(s trainer.Start) {
	v.baseline.Loss = s.Baseline.TestLoss
	switch score := s.Baseline; {
	case score.Fit != nil:
		v.baseline.R2, v.baseline.RMSE = &score.TestR2, &score.TestRMSE
	case score.Surprise != nil:
		v.baseline.Perplexity = &score.TestPerplexity
	default:
		v.baseline.Accuracy = &score.TestAccuracy
	}
}

type jsonSpeed struct {
	SamplesPerSecond float64  `json:"samples_per_s"`
	CommHidden       *float64 `json:"comm_hidden,omitempty"`
}

func speedFields(p trainer.Progress) jsonSpeed {
	fields := jsonSpeed{SamplesPerSecond: benchmark.Rate(p.SamplesPerSecond)}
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
		jsonBaseline
	}{"epoch", e, v.baseline})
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
		jsonBaseline
		Seconds float64 `json:"seconds"`
		jsonSpeed
		WeightsSHA256 string `json:"weights_sha256"`
		Sample        string `json:"sample,omitempty"`
	}{
		"result", r.Recipe.Model, r.Params, r.World, r.Transport, len(r.Plan.Buckets), r.Last, v.baseline,
		r.Elapsed.Round(time.Millisecond).Seconds(), speedFields(r.Final), r.WeightsSHA256, r.Sample,
	})
}
