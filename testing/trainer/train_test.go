package trainer_test

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestDefaultRunLearnsTheDigits(t *testing.T) {
	output := command(t, ddptrain).expect(0)
	mustContain(t, output, "2 ranks", "layer0.weight", "epoch 10/10", "hidden")
	_, last, _ := strings.Cut(output, "Held-out accuracy")
	var accuracy float64
	if _, err := fmt.Sscanf(last, "%f,", &accuracy); err != nil || accuracy < 0.95 || strings.ContainsAny(output, "\r\x1b") {
		t.Errorf("want plain lines and an accuracy of 0.95, got:\n%s", output)
	}
}

func TestWeightsDependOnNothingButTheRecipe(t *testing.T) {
	want := train(t, "--nproc", "2")
	for _, flags := range []string{
		"--backend tcp", "--threads 2", "--bucket-cap 1KiB", "--bucket layer0,layer1 --bucket head",
		"--shard optimizer", "--shard params", "--shard params --gather-limit 1 --bucket-cap 1KiB",
	} {
		if got := train(t, strings.Fields("--nproc 2 "+flags)...); got != want {
			t.Errorf("%s: got %+v, want %+v", flags, got, want)
		}
	}
	if other := train(t, "--nproc", "2", "--seed", "2"); other.Hash == want.Hash || want.World != 2 || want.Steps != 48 {
		t.Errorf("seed 1 gives %+v, and seed 2 %+v", want, other)
	}
}

func TestEveryLauncherGivesTheSameWeights(t *testing.T) {
	want := train(t, "--nproc", "2")
	shapedLink, _ := filepath.Abs(filepath.Join(checkout, "bench", "shaped-link"))
	for name, launcher := range map[string][]string{
		"ddprun":      {ddprun, "--nproc", "2", "--"},
		"torchrun":    {"torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"},
		"mpirun":      {"mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-np", "2"},
		"shaped-link": {shapedLink, "1gbit", "--"},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "ddprun" {
				long(t)
			}
			if _, err := exec.LookPath(launcher[0]); err != nil {
				t.Skip(err)
			}
			if name == "shaped-link" && (os.Geteuid() != 0 || exec.Command("unshare", "--net", "taskset", "-c", "1", "tc", "qdisc").Run() != nil) {
				t.Skip("needs root, network namespaces, tc and two cores")
			}
			if got := command(t, launcher[0], with(with(launcher[1:], ddptrain), small...)...).result(); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		})
	}
}

// The digits have 1,442 training samples, so steps of 144 end an epoch with two:
// none for the third rank, or for any second run. SGD, unlike Adam, would show
// a gradient of the wrong scale.
func TestShortBatchesGiveTheExactMean(t *testing.T) {
	for reference, others := range map[string][]string{
		"--batch 144":  {"--nproc 3 --batch 48", "--nproc 2 --batch 24 --accumulate 3"},
		"--batch 1442": {"--batch 2000", "--nproc 3 --batch 500 --accumulate 2"},
	} {
		run := func(flags string) result { return train(t, strings.Fields("--optimizer sgd --lr 0.1 "+flags)...) }
		want := run(reference)
		for _, flags := range others {
			got := run(flags)
			if math.Abs(got.Loss-want.Loss) > 1e-4 || math.Abs(got.TestLoss-want.TestLoss) > 1e-4 || got.TestAccuracy != want.TestAccuracy {
				t.Errorf("%s gives %+v, but %s gives %+v", flags, got, reference, want)
			}
		}
	}
}

// With padding in its statistics, BatchNorm would depend on the batch's spare room.
func TestBatchNormCountsNoPadding(t *testing.T) {
	run := func(flags string) result {
		return train(t, strings.Fields("--model resnet --width 4 --depth 1 --optimizer sgd --epochs 2 "+flags)...)
	}
	want := run("--batch 1442")
	for _, flags := range []string{"--batch 2000", "--nproc 3 --batch 700 --sync-batch-norm"} {
		if got := run(flags); math.Abs(got.Loss-want.Loss) > 1e-5 || math.Abs(got.TestLoss-want.TestLoss) > 1e-5 {
			t.Errorf("%s gives %+v, want %+v", flags, got, want)
		}
	}
}

func TestEveryRecipeLearns(t *testing.T) {
	seen := map[string]string{}
	for _, flags := range []string{
		"", "--optimizer adamw", "--optimizer sgd --lr 0.2", "--clip 0.1", "--compress fp16", "--compress bf16", "--compress powersgd",
		"--model cnn --width 8", "--model mobilenet --width 8 --depth 2",
		"--model resnet --width 12 --depth 1 --epochs 6", "--model resnet --width 12 --depth 1 --epochs 6 --sync-batch-norm",
	} {
		got := train(t, strings.Fields("--nproc 2 --lr 0.02 "+flags)...)
		if got.TestAccuracy < 0.85 {
			t.Errorf("%q reaches only %.3f", flags, got.TestAccuracy)
		}
		if other, found := seen[got.Hash]; found {
			t.Errorf("%q and %q give the same weights", flags, other)
		}
		seen[got.Hash] = flags
	}
}

func TestLanguageModelsLearnAText(t *testing.T) {
	const line = "the quick brown fox jumps over a lazy dog\n"
	text := write(t, "text", strings.Repeat(line, 100))
	for _, model := range []string{"gpt", "lstm", "llama --width 128 --length 32 --lr 0.005"} {
		folder := t.TempDir()
		got := train(t, with(strings.Fields("--nproc 2 --width 32 --depth 1 --batch 2 --lr 0.02 --epochs 6 --model "+model), "--data", text, "--checkpoint", folder)...)
		if got.TestLoss > 1 || len(got.Sample) < 200 {
			t.Errorf("%s: %+v", model, got)
		}
		prompt := write(t, "prompt", line+"the qui")
		mustContain(t, command(t, ddptrain, "predict", "--checkpoint", folder, "--data", prompt).expect(0), "the quick")
	}
}

func trees() string {
	var table strings.Builder
	for i := range 150 {
		fmt.Fprintf(&table, "%s,%.1f,%d\n", []string{"oak", "=1+1", "<b>elm</b>"}[i%3], float64(i%7)/2, 90000+1000*(i%3)+i)
	}
	return "species,girth,height\n" + table.String()
}

func TestTrainOnATableThenPredict(t *testing.T) {
	folder, page := t.TempDir(), filepath.Join(t.TempDir(), "run.html")
	flags := []string{"--label", "species", "--nproc", "2", "--batch", "8", "--lr", "0.02"}
	clean := train(t, with(flags, "--data", write(t, "trees & co.csv", trees()), "--checkpoint", folder, "--report", page)...)
	saved := "\ufeffTrees;;\r\n;;\r\n" + strings.NewReplacer(",", ";", ".", ",", "\n", "\r\n").Replace(trees())
	if got := train(t, with(flags, "--data", write(t, "saved.csv", saved))...); got != clean || got.TestAccuracy != 1 {
		t.Errorf("got %+v, want %+v with all right", got, clean)
	}

	html := read(t, page)
	mustContain(t, html, "trees &amp; co.csv", "layer0.weight", clean.Hash)
	if strings.Count(html, "<svg") != 3 || strings.Contains(html, "src=") || strings.Contains(html, "<script") {
		t.Errorf("the report must have three inline pictures, and load nothing:\n%.2000s", html)
	}

	fresh := write(t, "new.csv", "id,Height,girth\nA,92070,1\nB,90070,2\nC,91070,0.5\n")
	rows := strings.Split(command(t, ddptrain, "predict", "--checkpoint", folder, "--data", fresh).expect(0), "\n")
	for i, want := range []string{"label,probability", "<b>elm</b>,", "oak,", "'=1+1,"} {
		if len(rows) != 5 || !strings.HasPrefix(rows[i], want) {
			t.Fatalf("row %d of %q must start with %q", i, rows, want)
		}
	}
}
