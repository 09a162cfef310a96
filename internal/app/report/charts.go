// Package report draws a plan's timeline, and a page about a training run.
package report

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"regexp"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/lockstep/lockstep/internal/app/trainer"
)

var (
	blue     = color.RGBA{0x2b, 0x6c, 0xb0, 0xff}
	teal     = color.RGBA{0x2c, 0x85, 0x7d, 0xff}
	slate    = color.RGBA{0x4a, 0x55, 0x68, 0xff}
	orange   = color.RGBA{0xd9, 0x6b, 0x0b, 0xff}
	grey     = color.Gray{0xd8}
	sansFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
)

func newPlot(title, xLabel string) *plot.Plot {
	p := plot.New()
	p.Title.Text, p.X.Label.Text = title, xLabel
	p.Title.TextStyle.Font, p.Title.Padding = font.From(sansFont, 12), 8
	for _, style := range []*draw.TextStyle{&p.X.Label.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label, &p.Legend.TextStyle} {
		style.Font = font.From(sansFont, 10)
	}
	p.X.Tick.Marker, p.Y.Tick.Marker = plot.TickerFunc(roundTicks), plot.TickerFunc(roundTicks)
	return p
}

// roundTicks marks multiples of 1, 2 or 5 times a power of ten; the library's
// own choice falls on values such as 0.25, 1.25 and 2.25.
func roundTicks(low, high float64) (ticks []plot.Tick) {
	const most = 7
	power := math.Floor(math.Log10((high - low) / most))
	step := math.Pow(10, power)
	for _, factor := range []float64{2, 2.5, 2} {
		if (high-low)/step > most {
			step *= factor
		}
	}
	for i := range most + 1 {
		if value := (math.Ceil(low/step) + float64(i)) * step; value <= high {
			ticks = append(ticks, plot.Tick{Value: value, Label: strconv.FormatFloat(value, 'f', -1, 32)})
		}
	}
	return ticks
}

// toSVG returns an svg element, which may stand alone or in a page.
func toSVG(p *plot.Plot, width, height vg.Length) ([]byte, error) {
	const margin = 10
	canvas := vgsvg.New(width, height)
	whole := draw.New(canvas)
	whole.SetColor(color.White)
	whole.Fill(whole.Path())
	p.Draw(draw.Crop(whole, margin, -2*margin, margin, -margin))
	var svg bytes.Buffer
	if _, err := canvas.WriteTo(&svg); err != nil {
		return nil, err
	}
	element := svg.Bytes()[bytes.Index(svg.Bytes(), []byte("<svg")):]
	// Arial and Helvetica have the widths of Liberation Sans, which few have.
	return regexp.MustCompile(`font-family:[^;]*`).ReplaceAll(element, []byte("$0,Arial,Helvetica,sans-serif")), nil
}

const chartWidth, chartHeight = 360, 240

type series struct {
	name   string
	color  color.Color
	points plotter.XYs
}

func curves(title string, lastStep int, all ...series) (*plot.Plot, error) {
	const mostMarkedPoints = 40
	p := newPlot(title, "step")
	grid := plotter.NewGrid()
	grid.Horizontal.Color, grid.Vertical.Color = grey, nil
	p.Add(grid)
	p.Legend.Top, p.Legend.Padding = true, 4
	for _, s := range all {
		line, marks, err := plotter.NewLinePoints(s.points)
		if err != nil {
			return nil, fmt.Errorf("drawing %s: %w", title, err)
		}
		line.Color, line.Width = s.color, 1.4
		marks.Color, marks.Shape, marks.Radius = s.color, draw.CircleGlyph{}, 2.2
		if p.Add(line); len(s.points) <= mostMarkedPoints {
			p.Add(marks)
		}
		p.Legend.Add(s.name, line)
	}
	p.X.Min, p.X.Max = 0, float64(lastStep)
	return p, nil
}

func lossChart(history trainer.History, epochs []trainer.Epoch) ([]byte, error) {
	training, heldOut := series{name: "training", color: blue}, series{name: "held out", color: orange}
	for i, mean := range history.Curve {
		training.points = append(training.points, plotter.XY{X: float64(min((i+1)*history.Stride, history.Steps)), Y: mean.Value()})
	}
	for _, epoch := range epochs {
		heldOut.points = append(heldOut.points, plotter.XY{X: float64(epoch.Steps), Y: epoch.TestLoss})
	}
	p, err := curves("Loss", history.Steps, training, heldOut)
	if err != nil {
		return nil, err
	}
	return toSVG(p, chartWidth, chartHeight)
}

func scoreChart(history trainer.History, epochs []trainer.Epoch, baseline trainer.Score) ([]byte, error) {
	title, value := "Held-out accuracy, %", func(s trainer.Score) float64 { return 100 * s.TestAccuracy }
	if baseline.Fit != nil {
		title, value = "Held-out R²", func(s trainer.Score) float64 { return s.TestR2 }
	}
	if baseline.Surprise != nil {
		title, value = "Held-out perplexity", func(s trainer.Score) float64 { return s.TestPerplexity }
	}
	heldOut := series{name: "model", color: orange}
	for _, epoch := range epochs {
		heldOut.points = append(heldOut.points, plotter.XY{X: float64(epoch.Steps), Y: value(epoch.Score)})
	}
	level := plotter.XYs{{Y: value(baseline)}, {X: float64(history.Steps), Y: value(baseline)}}
	p, err := curves(title, history.Steps, heldOut, series{"baseline", slate, level})
	if err != nil {
		return nil, err
	}
	p.Legend.Top, p.Legend.YOffs = false, 20
	return toSVG(p, chartWidth, chartHeight)
}
