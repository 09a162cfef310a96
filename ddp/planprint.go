package ddp

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/emicklei/dot"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"gorgonia.org/gorgonia"
)

// String returns the plan as a table, for people; its form may change.
func (p *Plan) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "subgraph\toperations\tbytes\tparameters")
	for i, subgraph := range p.Subgraphs {
		names := make([]string, len(subgraph.Params))
		for j, param := range subgraph.Params {
			names[j] = param.Name()
		}
		fmt.Fprintf(table, "%d\t%d\t%s\t%s\n", i, len(subgraph.Nodes), byteSize(subgraph.Bytes), abridge(names))
	}
	fmt.Fprintln(table)
	fmt.Fprintln(table, "bucket\tcollective\tbytes\thidden\texposed\tlimiting factor\tparameters")
	for i, b := range p.Buckets {
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%s\n", i, b.Kind, byteSize(b.Bytes), millis(b.Hidden), millis(b.Exposed), b.Limit, abridge(b.Params))
	}
	table.Flush()
	fmt.Fprintf(&text, "\npredicted step on %d × %s: %s = compute %s + exposed communication %s",
		p.World, p.Device, millis(p.Step), millis(p.Compute), millis(p.Exposed))
	if p.Copies > 0 {
		fmt.Fprintf(&text, " + copies to and from the host %s", millis(p.Copies))
	}
	fmt.Fprintf(&text, "\npeak memory of a rank: %s\n", byteSize(p.PeakMemory))
	return text.String()
}

func byteSize(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

func millis(d time.Duration) string { return fmt.Sprintf("%.2f ms", d.Seconds()*1e3) }

func abridge(names []string) string {
	const shown = 4
	if len(names) > shown {
		return fmt.Sprintf("%s … %s (%d)", strings.Join(names[:shown-1], ", "), names[len(names)-1], len(names))
	}
	return strings.Join(names, ", ")
}

// WriteDOT draws the split graph in Graphviz's language, each subgraph in a box.
func (p *Plan) WriteDOT(w io.Writer) error {
	graph := dot.NewGraph(dot.Directed)
	drawn := map[*gorgonia.Node]dot.Node{}
	draw := func(in *dot.Graph, n *gorgonia.Node, label string) dot.Node {
		drawn[n] = in.Node(fmt.Sprint(len(drawn))).Label(fmt.Sprintf("%s\n%v", label, n.Shape()))
		return drawn[n]
	}
	for i, subgraph := range p.Subgraphs {
		box := graph.Subgraph(fmt.Sprintf("subgraph %d: %s", i, byteSize(subgraph.Bytes)), dot.ClusterOption{})
		for _, param := range subgraph.Params {
			draw(box, param, param.Name()).Box().Attr("style", "filled").Attr("fillcolor", "lightblue")
		}
		for _, n := range subgraph.Nodes {
			if inspect.Kind(n) == inspect.KindSize { // only a broadcast's bookkeeping
				continue
			}
			to := draw(box, n, n.Op().String())
			for _, child := range inspect.Children(n) {
				if _, ok := drawn[child]; !ok && inspect.Kind(child) == inspect.KindInput {
					draw(graph, child, child.Name()).Box()
				}
				if from, ok := drawn[child]; ok {
					graph.Edge(from, to)
				}
			}
		}
	}
	_, err := io.WriteString(w, graph.String())
	return err
}
