package report

import (
	"image/color"
	"slices"
	"strings"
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
	keyHeight      = computeLane + 0.7
	laneHalfHeight = 0.38
)

// Timeline draws one step's compute and communication lanes as SVG.
func Timeline(title string, spans []ddp.Span) ([]byte, error) {
	p := newPlot(title, "milliseconds")
	p.Add(lanes(byPhase(spans)))
	p.NominalY("network", "compute")
	p.X.Padding, p.Y.Padding = 6, 2
	return toSVG(p, 740, 190)
}

// phaseColors has the words that start the names of compute spans. Spans that
// start otherwise belong to the update.
var phaseColors = map[string]color.Color{"forward": teal, "backward": blue, "compute": blue, "update": slate}

// byPhase joins the instructions of a phase that follow one another without a wait.
func byPhase(spans []ddp.Span) (joined []ddp.Span) {
	const noWait = 5 * time.Microsecond
	var comm []ddp.Span
	for _, span := range spans {
		if span.Comm {
			comm = append(comm, span)
			continue
		}
		if span.Name, _, _ = strings.Cut(span.Name, " "); phaseColors[span.Name] == nil {
			span.Name = "update"
		}
		if last := len(joined) - 1; last >= 0 && joined[last].Name == span.Name && span.Start-joined[last].End <= noWait {
			joined[last].End = span.End
		} else {
			joined = append(joined, span)
		}
	}
	return append(joined, comm...)
}

// lanes is a plot.Plotter of spans.
type lanes []ddp.Span

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1e3 }

// DataRange implements plot.DataRanger.
func (l lanes) DataRange() (xMin, xMax, yMin, yMax float64) {
	for _, span := range l {
		xMax = max(xMax, milliseconds(span.End))
	}
	return 0, xMax, commLane - 0.5, keyHeight + 0.1
}

// Plot implements plot.Plotter.
func (l lanes) Plot(c draw.Canvas, p *plot.Plot) {
	const gap = 0.5
	toX, toY := p.Transforms(&c)
	label := draw.TextStyle{Color: color.White, Font: font.From(sansFont, 9), XAlign: draw.XCenter, YAlign: draw.YCenter, Handler: p.TextHandler}
	for _, span := range l {
		lane, fill := float64(computeLane), phaseColors[span.Name]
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
		firstWord, _, _ := strings.Cut(span.Name, " ")
		for _, text := range []string{span.Name, firstWord} {
			if label.Width(text)+4 < right-left {
				c.FillText(label, vg.Point{X: (left + right) / 2, Y: toY(lane)}, text)
				break
			}
		}
	}
	l.drawKey(c, label, toY(keyHeight))
}

// drawKey names the colours of the phases, whose boxes may be too narrow to.
func (l lanes) drawKey(c draw.Canvas, style draw.TextStyle, y vg.Length) {
	const side = 8
	style.Color, style.XAlign = color.Black, draw.XLeft
	x := c.Min.X
	for _, phase := range []string{"forward", "backward", "update"} {
		if slices.ContainsFunc(l, func(span ddp.Span) bool { return span.Name == phase }) {
			c.SetColor(phaseColors[phase])
			c.Fill(vg.Rectangle{Min: vg.Point{X: x, Y: y - side/2}, Max: vg.Point{X: x + side, Y: y + side/2}}.Path())
			c.FillText(style, vg.Point{X: x + 1.5*side, Y: y}, phase)
			x += style.Width(phase) + 3*side
		}
	}
}
