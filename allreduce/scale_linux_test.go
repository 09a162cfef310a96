package allreduce_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// sharedBytes returns how much shared memory the process has mapped.
func (p *process) sharedBytes() (total int) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.command.Process.Pid))
	must(p.t, err)
	for line := range strings.Lines(string(maps)) {
		var lo, hi int
		if _, err := fmt.Sscanf(line, "%x-%x", &lo, &hi); err == nil && strings.Contains(line, "memfd:lockstep") {
			total += hi - lo
		}
	}
	return total
}

func TestManyLocalRanksTakeLittleEach(t *testing.T) {
	world := 32
	if longTests {
		world = 128
	}
	ranks := newJob(t, world).startAll(slices.Repeat([]string{"usual"}, world)...)
	var descriptors []int
	total, rings := 0, 0
	for _, p := range ranks {
		descriptors = append(descriptors, len(p.descriptors()))
		total += descriptors[len(descriptors)-1]
		rings += p.sharedBytes() / 2 // two ranks map each
	}
	t.Logf("%d ranks have %d descriptors each, %d at most besides rank 0's %d, and %d MB of rings in all",
		world, total/world, slices.Max(descriptors[1:]), descriptors[0], rings/1e6)
	if total > 40*world || rings > 2e6*world || rings == 0 {
		t.Error("want at most 40 descriptors and 2 MB for each rank")
	}
	cue(ranks...)
	succeed(ranks...)
}
