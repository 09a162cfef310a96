package report

import (
	"image/color"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/lockstep/lockstep/ddp"
)

const (
	commLane = iota
	computeLane
	laneHalfHeight = 0.38
)

// Timeline draws one step's compute and communication lanes as SVG.
func Timeline(title string, spans []ddp.Span) ([]byte, error) {
	p := newPlot(title, "milliseconds")
	p.Add(lanes(spans))
	p.NominalY("network", "compute")
	p.X.Padding, p.Y.Padding = 6, 2
	return toSVG(p, 740, 180)
}

// lanes is a plot.Plotter of spans.
type lanes []ddp.Span

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1e3 }

// DataRange implements plot.DataRanger.
func (l lanes) DataRange() (xMin, xMax, yMin, yMax float64) {
	for _, span := range l {
		xMax = max(xMax, milliseconds(span.End))
	}
	return 0, xMax, commLane - 0.5, computeLane + 0.5
}

// Plot implements plot.Plotter.
func (l lanes) Plot(c draw.Canvas, p *plot.Plot) {
	const gap = 0.5
	toX, toY := p.Transforms(&c)
	label := draw.TextStyle{Color: color.White, Font: font.From(sansFont, 9), XAlign: draw.XCenter, YAlign: draw.YCenter, Handler: p.TextHandler}
	for _, span := range l {
		lane, fill := float64(computeLane), blue
		if span.Comm {
			lane, fill = commLane, orange
		}
		left, right := toX(milliseconds(span.Start)), toX(milliseconds(span.End))
		if right-left > 4*gap {
			right -= gap
		}
		box := vg.Rectangle{Min: vg.Point{X: left, Y: toY(lane - laneHalfHeight)}, Max: vg.Point{X: right, Y: toY(lane + laneHalfHeight)}}
		c.SetColor(fill)
		c.Fill(box.Path())
		if label.Width(span.Name)+4 < right-left {
			c.FillText(label, vg.Point{X: (left + right) / 2, Y: toY(lane)}, span.Name)
		}
	}
}
