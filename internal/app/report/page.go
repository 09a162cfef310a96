package report

import (
	"bytes"
	_ "embed" // for the template
	"errors"
	"fmt"
	"html/template"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/lockstep/lockstep/internal/app/benchmark"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

//go:embed page.html
var pageSource string

type page struct {
	*trainer.Result
	Data                  string
	Epochs                []trainer.Epoch
	Hidden                string
	Loss, Score, Timeline template.HTML
}

// Page returns a self-contained HTML page about a run on the named data.
func Page(result *trainer.Result, data string) ([]byte, error) {
	p := page{Result: result, Data: data, Epochs: result.History.Epochs}
	if result.History.Current.Samples > 0 {
		p.Epochs = append(slices.Clip(p.Epochs), result.Last)
	}
	if share, communicated := trainer.Hidden(result.Final.Stats); communicated {
		p.Hidden = percent(share)
	}
	var failure error
	// The plotting library escapes the text in its pictures.
	inline := func(svg []byte, err error) template.HTML {
		failure = errors.Join(failure, err)
		return template.HTML(svg)
	}
	p.Loss, p.Score = inline(lossChart(result.History, p.Epochs)), inline(scoreChart(result.History, p.Epochs, result.Baseline))
	if spans := result.Final.Stats.Timeline; len(spans) > 0 {
		p.Timeline = inline(Timeline("The last step on rank 0, as measured", spans))
	}
	layout, err := template.New("page").Funcs(template.FuncMap{
		"percent": percent,
		"count":   func(n int) string { return humanize.Comma(int64(n)) },
		"rate":    func(x float64) string { return humanize.Commaf(benchmark.Rate(x)) },
		"bytes":   func(n int64) string { return humanize.IBytes(uint64(n)) },
		"ms":      func(d time.Duration) string { return fmt.Sprintf("%.2f", milliseconds(d)) },
	}).Parse(pageSource)
	if err := errors.Join(failure, err); err != nil {
		return nil, err
	}
	var html bytes.Buffer
	err = layout.Execute(&html, p)
	return html.Bytes(), err
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
