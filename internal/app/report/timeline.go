package report

import (
	"image/color"
	"strconv"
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

// Timeline draws one step's compute and communication lanes as SVG. A
// subgraph's backward pass and its collectives have one colour and one number.
func Timeline(title string, spans []ddp.Span) ([]byte, error) {
	p := newPlot(title, "milliseconds")
	p.Add(lanes(spans))
	p.NominalY("network", "compute")
	p.X.Padding, p.Y.Padding = 6, 2
	return toSVG(p, 740, 190)
}

// subgraphColors are reused in turn, so that neighbours differ.
var subgraphColors = []color.Color{blue, orange, color.RGBA{0x80, 0x5a, 0xd5, 0xff}, color.RGBA{0xc5, 0x30, 0x50, 0xff}}

// look returns a span's colour, and its labels from the longest to the shortest.
func look(span ddp.Span) (fill color.Color, labels []string) {
	kind, _, _ := strings.Cut(span.Name, " ")
	switch number := strconv.Itoa(span.Subgraph); {
	case span.Subgraph >= 0 && (span.Comm || kind == "backward"):
		return subgraphColors[span.Subgraph%len(subgraphColors)], []string{kind + " " + number, number}
	case kind == "forward":
		return teal, []string{span.Name}
	}
	return slate, []string{span.Name, kind}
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
		fill, labels := look(span)
		lane := float64(computeLane)
		if span.Comm {
			lane = commLane
		}
		left, right := toX(milliseconds(span.Start)), toX(milliseconds(span.End))
		if right-left > 4*gap {
			right -= gap
		}
		box := vg.Rectangle{Min: vg.Point{X: left, Y: toY(lane - laneHalfHeight)}, Max: vg.Point{X: right, Y: toY(lane + laneHalfHeight)}}
		c.SetColor(fill)
		c.Fill(box.Path())
		for _, text := range labels {
			if label.Width(text)+4 < right-left {
				c.FillText(label, vg.Point{X: (left + right) / 2, Y: toY(lane)}, text)
				break
			}
		}
	}
	drawKey(c, label, toY(keyHeight))
}

// drawKey names the colours, whose boxes may be too narrow to.
func drawKey(c draw.Canvas, style draw.TextStyle, y vg.Length) {
	const side = 8
	style.Color, style.XAlign = color.Black, draw.XLeft
	x := c.Min.X
	for _, entry := range []struct {
		name   string
		colors []color.Color
	}{
		{"forward", []color.Color{teal}},
		{"update", []color.Color{slate}},
		{"each subgraph's backward pass, and below it the collectives that carry its parameters", subgraphColors},
	} {
		for _, fill := range entry.colors {
			c.SetColor(fill)
			c.Fill(vg.Rectangle{Min: vg.Point{X: x, Y: y - side/2}, Max: vg.Point{X: x + side, Y: y + side/2}}.Path())
			x += side
		}
		c.FillText(style, vg.Point{X: x + side/2, Y: y}, entry.name)
		x += style.Width(entry.name) + 2*side
	}
}
