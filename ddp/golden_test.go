package ddp_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/program"
)

var rewriteGolden = flag.Bool("golden", false, "rewrite the programs in testdata/programs")

// defaultStep compiles a benchmark model with the default options, for 4 ranks at 10 Gbit/s.
func defaultStep(t *testing.T, config models.Config, opts ...ddp.Option) *compile.Program {
	t.Helper()
	m, err := models.New(config)
	ok(t, err)
	adam, err := optim.Adam(1e-3)
	ok(t, err)
	step, err := ddp.SimulatedProgram(m.Graph, m.Params, engine.Cluster{World: 4, BitsPerSecond: 10e9, Latency: 20e-6},
		append(opts, ddp.WithLoss(m.Loss), ddp.WithOptimizer(adam), ddp.WithFixedCosts(cost.Link{}))...)
	ok(t, err)
	return step
}

// transcript has a line for each instruction, without the names of temporaries,
// which any change would shift. A run of equal lines is written once.
func transcript(step *compile.Program) []string {
	var lines []string
	previous, count := "", 0
	for i, in := range step.Program {
		if stage := step.Stages[step.StageAt(i)]; stage.First == i {
			lines, previous = append(lines, stage.Name+":"), ""
		}
		line := "\t" + compile.DescribeFully(in)
		if in.Collective != nil {
			line = fmt.Sprint("\t", in.Op, " ", line[1:])
		}
		if line == previous {
			count++
			lines[len(lines)-1] = fmt.Sprint(line, " ×", count)
		} else {
			lines, previous, count = append(lines, line), line, 1
		}
	}
	return lines
}

// The whole steps show any change to fusion, to the cuts or to the schedule. After
// one that is meant, run go test ./ddp -run Golden -golden, and read the difference.
func TestGoldenPrograms(t *testing.T) {
	for _, config := range []models.Config{
		{Name: "mlp"}, {Name: "cnn"}, {Name: "gpt"}, {Name: "resnet"}, {Name: "lstm", Sample: []int{4}}, {Name: "llama", Depth: 2},
	} {
		t.Run(config.Name, func(t *testing.T) {
			got, path := transcript(defaultStep(t, config)), filepath.Join("testdata", "programs", config.Name+".txt")
			if *rewriteGolden {
				ok(t, os.WriteFile(path, []byte(strings.Join(got, "\n")+"\n"), 0o644))
			}
			text, err := os.ReadFile(path)
			ok(t, err)
			want := strings.Split(strings.ReplaceAll(string(text), "\r\n", "\n"), "\n")
			for i, line := range append(got, "") {
				if line != want[i] {
					t.Fatalf("%s:%d: got\n%s\nwant\n%s\nif that is meant, run go test ./ddp -run Golden -golden", path, i+1, line, want[i])
				}
			}
		})
	}
}

// This holds whatever the golden programs are rewritten to.
func TestDefaultStepsOverlapAndFuse(t *testing.T) {
	for _, config := range []models.Config{{Name: "mlp"}, {Name: "gpt"}, {Name: "gpt", Recompute: true}, {Name: "resnet"}} {
		step := defaultStep(t, config)
		lastProduct := 0
		for i, in := range step.Program {
			if in.Phase == program.Backward && (in.Op == program.MatMul || in.Op == program.ConvFilterGrad) {
				lastProduct = i
			}
		}
		early, total := 0, 0
		for i, in := range step.Program {
			switch {
			case step.Carries[in.Collective] == nil:
			case in.Op == program.Wait && i < lastProduct:
				t.Errorf("%+v: the backward pass waits for %s", config, in.Label)
			case in.Op == program.Start:
				total += cost.Bytes(in)
				if i < lastProduct {
					early += cost.Bytes(in)
				}
			}
		}
		if 2*early < total {
			t.Errorf("%s: only %d of %d bytes start during the backward pass", config.Name, early, total)
		}
		fused := slices.ContainsFunc(step.Program, func(in *program.Instr) bool { return in.Op == program.AttentionGrad })
		if fused != (config.Name == "gpt") {
			t.Errorf("%s has fused attention: %t", config.Name, fused)
		}
	}
}
