package examples

import (
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func output(t *testing.T, command ...string) string {
	t.Helper()
	text, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, text)
	}
	return string(text)
}

// numbersAfter returns the number that follows each occurrence of a label.
func numbersAfter(t *testing.T, label, text string) (numbers []float64) {
	t.Helper()
	for _, match := range regexp.MustCompile(label+` (\S+)`).FindAllStringSubmatch(text, -1) {
		number, err := strconv.ParseFloat(match[1], 64)
		if err != nil {
			t.Fatal(err)
		}
		numbers = append(numbers, number)
	}
	if numbers == nil {
		t.Fatalf("no %q in:\n%s", label, text)
	}
	return numbers
}

func TestExamples(t *testing.T) {
	bin := t.TempDir()
	output(t, "go", "build", "-o", bin, "./before", "./after", "./resume", "./finetune")
	output(t, "go", "build", "-C", "..", "-o", bin, "./cmd/ddprun")
	program := func(name string) string { return filepath.Join(bin, name) }
	onTwoRanks := func(command ...string) string {
		return output(t, append([]string{program("ddprun"), "--nproc", "2", "--"}, command...)...)
	}

	t.Run("before and after", func(t *testing.T) {
		together := onTwoRanks(program("after"))
		for _, text := range []string{output(t, program("before")), output(t, program("after")), together} {
			if loss := slices.Max(numbersAfter(t, "step 1500 loss", text)); loss > 0.05 { // guessing gives 0.25
				t.Errorf("did not learn:\n%s", text)
			}
		}
		if weights := numbersAfter(t, "first weight", together); len(weights) != 2 || weights[0] != weights[1] {
			t.Errorf("the ranks ended with different weights:\n%s", together)
		}
	})

	t.Run("finetune", func(t *testing.T) {
		losses := numbersAfter(t, "loss", onTwoRanks(program("finetune"), "-dir", t.TempDir()))
		if len(losses) != 3 || losses[1] > losses[0]/5 || math.Abs(losses[2]-losses[1]) > 2e-4 {
			t.Errorf("the base, tuned and merged models have the losses %v", losses)
		}
	})

	t.Run("resume", func(t *testing.T) {
		losses := func(dir, epochs string) []float64 {
			return numbersAfter(t, "loss", onTwoRanks(program("resume"), "-dir", dir, "-epochs", epochs))
		}
		steady, dir := losses(t.TempDir(), "20"), t.TempDir()
		if resumed := append(losses(dir, "7"), losses(dir, "20")...); !slices.Equal(resumed, steady) || steady[19] > 0.01 {
			t.Errorf("losses with a stop are %v, and without %v", resumed, steady)
		}
		if alone := numbersAfter(t, "epoch", output(t, program("resume"), "-dir", dir, "-epochs", "21")); !slices.Equal(alone, []float64{21}) {
			t.Errorf("one rank went on with epochs %v, want only 21", alone)
		}
	})
}

func TestAfterChangesOnlyTheMachine(t *testing.T) {
	before, err := os.ReadFile("before/main.go")
	if err != nil {
		t.Fatal(err)
	}
	want := strings.NewReplacer(
		"\tG \"gorgonia", "\t\"github.com/lockstep/lockstep/ddp\"\n\tG \"gorgonia",
		"vm := G.NewTapeMachine(g, G.BindDualValues(params...))", "vm, err := ddp.NewMachine(g, params)\n\tcheck(err)",
	).Replace(string(before))
	if after, err := os.ReadFile("after/main.go"); err != nil || string(after) != want {
		t.Errorf("after/main.go differs from before/main.go in more than the machine (%v)", err)
	}
}
