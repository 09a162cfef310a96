package importer

import (
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"gorgonia.org/gorgonia"
)

// Warnings names places where Gorgonia has probably made one node of two while
// the graph was built. No machine can undo that.
func (m *Model) Warnings() []string {
	type axisOf struct {
		node *gorgonia.Node
		axis int
	}
	taken := map[axisOf]int{}
	for _, s := range m.slices {
		taken[axisOf{inspect.Children(s.node)[0], s.axis}] += s.built.count
	}
	var warnings []string
	for _, s := range m.slices {
		if sliced := inspect.Children(s.node)[0]; s.built.count%256 == 0 && s.size-taken[axisOf{sliced, s.axis}] >= 256 {
			warnings = append(warnings, fmt.Sprintf("Gorgonia merges slices whose bounds differ by a multiple of 256, and "+
				"%s has a slice %d wide beside positions that nothing takes; if you sliced those too, reshape first or use separate weights",
				sliced.Name(), s.built.count))
		}
	}
	for _, n := range m.forward {
		children := inspect.Children(n)
		if len(children) != 2 || children[0] != children[1] {
			continue
		}
		twin := children[0]
		if kind := inspect.Kind(twin); kind == kindDropout || kind == kindRandom || kind == inspect.KindInput && isUnnamed(twin) {
			warnings = append(warnings, fmt.Sprintf("both operands of %s are one node; Gorgonia merges unnamed inputs of one shape, "+
				"random nodes of one shape, and dropouts of one input", n.Name()))
		}
	}
	return warnings
}

// isUnnamed recognises the name that Gorgonia prints for an input without one.
func isUnnamed(n *gorgonia.Node) bool { return strings.Contains(n.Name(), "<nil>") }
