package ddp

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/emicklei/dot"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"gorgonia.org/gorgonia"
)

// String returns the plan as a table, for people; its form may change. The table
// has a row for each collective, under its subgraph, in the order of the backward pass.
func (p *Plan) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "subgraph\toperations\tbucket\tcollective\tbytes\thidden\texposed\tlimiting factor\tparameters")
	for i, subgraph := range slices.Backward(p.Subgraphs) {
		heading := fmt.Sprintf("%d\t%d", i, len(subgraph.Nodes))
		for j, b := range p.Buckets {
			if b.Subgraph != i {
				continue
			}
			if b.ByRows {
				b.Kind += " by rows"
			}
			fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\t%s\t%s\n",
				heading, j, b.Kind, byteSize(b.Bytes), millis(b.Hidden), millis(b.Exposed), b.Limit, abridge(b.Params))
			heading = "\t"
		}
		if heading != "\t" {
			fmt.Fprintf(table, "%s\t\tnone\n", heading)
		}
	}
	table.Flush()
	fmt.Fprintf(&text, "\npredicted step on %d × %s", p.World, p.Device)
	if 1 < p.Hosts && p.Hosts < p.World {
		fmt.Fprintf(&text, ", on %d hosts", p.Hosts)
	}
	fmt.Fprintf(&text, ": %s = compute %s + exposed communication %s", millis(p.Step), millis(p.Compute), millis(p.Exposed))
	if p.Copies > 0 {
		fmt.Fprintf(&text, " + copies to and from the host %s", millis(p.Copies))
	}
	if p.Corrected > 0 {
		fmt.Fprintf(&text, "\nreal steps that corrected these times: %d", p.Corrected)
	}
	fmt.Fprintf(&text, "\npeak memory of a rank: %s\n\ncostliest instructions:\n", byteSize(p.PeakMemory))
	for _, op := range p.Costliest {
		fmt.Fprintf(&text, "%12s %4d × %s\n", millis(op.Time), op.Count, op.Name)
	}
	if len(p.Fallbacks) > 0 {
		fmt.Fprintln(&text, "\nfallback ops, which Gorgonia runs and which are not timed:")
	}
	for _, op := range p.Fallbacks {
		fmt.Fprintf(&text, "%17d × %s\n", op.Count, op.Name)
	}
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

// WriteDOT draws the graph with the cuts that run, in Graphviz's language, each subgraph in a box.
func (p *Plan) WriteDOT(w io.Writer) error {
	graph := dot.NewGraph(dot.Directed)
	drawn := map[*gorgonia.Node]dot.Node{}
	draw := func(in *dot.Graph, n *gorgonia.Node, label string) dot.Node {
		drawn[n] = in.Node(fmt.Sprint(len(drawn))).Label(fmt.Sprintf("%s\n%v", label, n.Shape()))
		return drawn[n]
	}
	var operations gorgonia.Nodes
	for i, subgraph := range p.Subgraphs {
		var buckets []string
		for j, b := range p.Buckets {
			if b.Subgraph == i {
				buckets = append(buckets, fmt.Sprint(j))
			}
		}
		title := fmt.Sprintf("subgraph %d: %s, buckets %s", i, byteSize(subgraph.Bytes), cmp.Or(abridge(buckets), "none"))
		box := graph.Subgraph(title, dot.ClusterOption{})
		for _, param := range subgraph.Params {
			draw(box, param, param.Name()).Box().Attr("style", "filled").Attr("fillcolor", "lightblue")
		}
		for _, n := range subgraph.Nodes {
			if inspect.Kind(n) != inspect.KindSize { // only a broadcast's bookkeeping
				draw(box, n, n.Op().String())
				operations = append(operations, n)
			}
		}
	}
	for _, n := range operations { // after all nodes, since prefix groups may read from later subgraphs
		for _, child := range inspect.Children(n) {
			if _, ok := drawn[child]; !ok && inspect.Kind(child) == inspect.KindInput {
				draw(graph, child, child.Name()).Box()
			}
			if from, ok := drawn[child]; ok {
				graph.Edge(from, drawn[n])
			}
		}
	}
	_, err := io.WriteString(w, graph.String())
	return err
}
