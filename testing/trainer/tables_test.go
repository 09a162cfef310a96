package trainer_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

func price(area float64, zone string) float64 {
	return 1e5 + area*map[string]float64{"north": 3000, "south": 2000, "": 2500}[zone]
}

func houses() string {
	random, text := rand.New(rand.NewPCG(1, 2)), "id,area,zone,remark,price\n"
	for i := range 300 {
		area, zone := 40+200*random.Float64(), []string{"north", "south", "north", "south", ""}[random.IntN(5)]
		text += fmt.Sprintf("%d,%.1f,%s,visit no. %d,%.0f\n", i, area, zone, i, price(area, zone)+1e4*random.NormFloat64())
	}
	return text
}

func TestRegressionWithNoFlags(t *testing.T) {
	folder, table := t.TempDir(), write(t, "houses.csv", houses())
	job := command(t, ddptrain, "train", "--data", table, "--nproc", "2", "--checkpoint", folder, "--json", "--report", "run.html")
	output := job.expect(0)
	got := lastJSON[map[string]any](t, output)
	r2, rmse, baseline := got["test_r2"].(float64), got["test_rmse"].(float64), got["baseline_rmse"].(float64)
	unexplained := (1 - got["baseline_r2"].(float64)) * rmse * rmse / (baseline * baseline)
	if r2 < 0.97 || rmse < 5e3 || rmse > 3e4 || math.Abs(1-unexplained-r2) > 1e-9 || got["test_accuracy"] != nil {
		t.Errorf("got %v", got)
	}
	mustContain(t, job.stderr.String(), `identifiers (--keep uses one all the same): ["id"]`, `["remark"]`, "missing cells")
	mustContain(t, read(t, filepath.Join(job.Dir, "run.html")), "Held-out R²", "baseline")

	predict := command(t, ddptrain, "predict", "--checkpoint", folder, "--data", write(t, "new.csv", "zone,area\nNorth,200\nsouth,100\nwest,150\n"))
	rows := strings.Fields(predict.expect(0))
	for i, want := range []float64{price(200, "north"), price(100, "south"), price(150, "")} {
		if value, _ := strconv.ParseFloat(rows[i+1], 64); math.Abs(value/want-1) > 0.07 {
			t.Errorf("row %d of %q must be near %v", i+1, rows, want)
		}
	}
	mustContain(t, predict.stderr.String(), "1 cells with a category not seen")
	mustContain(t, command(t, ddptrain, "train", "--data", table, "--steps", "1").expect(0), "used as", "category, one of 2", "the baseline, always the mean")
}

func TestTheBaselineIsTheCommonestClass(t *testing.T) {
	table := write(t, "fraud.csv", strings.Repeat("1.5,fraud\n"+strings.Repeat("1.5,fine\n", 9), 10))
	got := lastJSON[map[string]any](t, command(t, ddptrain, "train", "--data", table, "--epochs", "1", "--json").expect(0))
	if got["baseline_accuracy"] != 0.9 {
		t.Errorf("got %v", got)
	}
}

func awaitSave(folder string) {
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if _, err := os.Stat(filepath.Join(folder, "checkpoint.safetensors")); err == nil {
			return
		}
	}
}

func (p *process) kill() {
	if err := p.Process.Kill(); err != nil {
		p.t.Fatal(err)
	}
	_ = p.Wait() // it was killed
}

func TestAFolderServesOneJobAtATime(t *testing.T) {
	folder := t.TempDir()
	flags := with(small, "--epochs", "50000", "--checkpoint", folder)
	first := command(t, ddptrain, flags...).start()
	awaitSave(folder)
	command(t, ddptrain, with(flags, "--nproc", "2")...).refuses(1, "another job is using")
	first.kill()
	command(t, ddptrain, with(flags, "--steps", "1")...).result()
}

func TestADivergedRunTakesItsAdvice(t *testing.T) {
	for _, advice := range [][]string{{"--lr", "0.1"}, {"--clip", "0.001"}} {
		flags := with(small, "--optimizer", "sgd", "--lr", "300", "--checkpoint", t.TempDir(), "--checkpoint-every", "1")
		command(t, ddptrain, flags...).refuses(1, "lower --lr")
		job := command(t, ddptrain, with(flags, advice...)...)
		if got := job.result(); got.TestLoss > 2.3 {
			t.Errorf("%s gives %+v", advice, got)
		}
		mustContain(t, job.stderr.String(), "starts again")
	}
	// Sound weights are kept, and the new rate takes effect.
	folder := t.TempDir()
	before := train(t, "--checkpoint", folder, "--steps", "31")
	if after := train(t, "--checkpoint", folder, "--lr", "1e-9"); math.Abs(after.TestLoss-before.TestLoss) > 1e-4 {
		t.Errorf("at a rate of nearly 0, %+v became %+v", before, after)
	}
}

// The fixtures were saved at step 7 by the trainer whose record had version 1.
// Beside each are what that trainer predicted, and where it ended.
func TestCheckpointsOfVersion1PredictAndResume(t *testing.T) {
	fixtures, _ := filepath.Abs(filepath.Join("testdata", "version1"))
	for name, c := range map[string]struct{ data, flags string }{
		"named":    {"trees.csv", "--data trees.csv --label species --width 8 --batch 16 --lr 0.02"},
		"headless": {"plots.data", "--data plots.data --ignore 1 --depth 1 --width 8 --batch 16 --epochs 4"},
		"resnet":   {"../../../../internal/app/data/digits/digits.csv", "--model resnet --width 2 --depth 1 --epochs 1 --batch 100 --nproc 2"},
		"lstm":     {"text.txt", "--model lstm --data text.txt --width 2 --depth 1 --batch 2 --epochs 2"},
	} {
		folder := filepath.Join(t.TempDir(), name)
		if err := os.CopyFS(folder, os.DirFS(filepath.Join(fixtures, name))); err != nil {
			t.Fatal(err)
		}
		run := func(args ...string) *process {
			job := command(t, ddptrain, with(args, "--checkpoint", folder)...)
			job.Dir = fixtures
			return job
		}
		got := strings.Split(run("predict", "--data", c.data).expect(0), "\n")
		for i, want := range strings.Split(strings.TrimSpace(read(t, filepath.Join(folder, "predicted.txt"))), "\n") {
			// Another CPU may round a probability's last digit otherwise.
			if cut := max(0, len(want)-2); i >= len(got) || !strings.HasPrefix(got[i], want[:cut]) {
				t.Fatalf("%s: line %d of %q must be %q", name, i+1, got, want)
			}
		}
		flags := strings.Fields("train --json " + c.flags)
		run(with(flags, "--steps", "8")...).result() // saved anew, it must still resume
		want := lastJSON[result](t, read(t, filepath.Join(folder, "result.json")))
		if end := run(flags...).result(); end.Steps != want.Steps || math.Abs(end.TestLoss-want.TestLoss) > 1e-4 {
			t.Errorf("%s ends at %+v, want %+v", name, end, want)
		}
	}
}
