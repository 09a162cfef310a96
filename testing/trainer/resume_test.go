package trainer_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestStopAndResumeChangesNothing(t *testing.T) {
	for _, recipe := range []string{"", "--model resnet --width 4 --depth 1", "--accumulate 2 --batch 24 --optimizer sgd --clip 0.5", "--compress powersgd"} {
		flags := strings.Fields("--nproc 2 " + recipe)
		want := train(t, flags...)
		flags = with(flags, "--checkpoint", filepath.Join(t.TempDir(), "new"))
		// One stop ends an epoch, and the other is inside one.
		if first, second := train(t, with(flags, "--steps", "16")...), train(t, with(flags, "--steps", "27")...); first.Steps != 16 || second.Steps != 27 {
			t.Errorf("%q stopped at steps %d and %d", recipe, first.Steps, second.Steps)
		}
		if got := train(t, flags...); got != want {
			t.Errorf("%q: got %+v, want %+v", recipe, got, want)
		}
	}
}

func TestResumeUnderOtherShardingAndRanks(t *testing.T) {
	want, folder := train(t, "--nproc", "2"), t.TempDir()
	train(t, "--nproc", "2", "--checkpoint", folder, "--steps", "10", "--shard", "params")
	train(t, "--nproc", "2", "--checkpoint", folder, "--steps", "20", "--shard", "optimizer")
	for range 2 { // the second time, nothing is left to do
		if got := train(t, "--nproc", "2", "--checkpoint", folder); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	if got := train(t, "--nproc", "3", "--checkpoint", folder, "--epochs", "4"); got.Steps != 48+11 || got.Loss >= want.Loss {
		t.Errorf("a fourth epoch on three ranks gives %+v, after %+v", got, want)
	}
}

func TestAnUnsuitableCheckpointIsRefusedAndKept(t *testing.T) {
	folder := t.TempDir()
	flags := with(small, "--nproc", "2", "--checkpoint", folder)
	command(t, ddptrain, with(flags, "--steps", "5")...).result()
	path := filepath.Join(folder, "checkpoint.safetensors")
	before := read(t, path)
	for words, more := range map[string][]string{
		"--seed 1 (now 2)":      {"--seed", "2"},
		"--width 48 (now 50)":   {"--width", "50"},
		"--batch 48 (now 8)":    {"--batch", "8"},
		"--lr 0.001 (now 0.01)": {"--lr", "0.01"},
		"other data":            {"--data", write(t, "trees.csv", trees()), "--label", "1"},
	} {
		command(t, ddptrain, with(flags, more...)...).refuses(1, words)
	}
	if read(t, path) != before {
		t.Error("a refusal changed the checkpoint")
	}
	if err := os.Truncate(path, int64(len(before)-1)); err != nil {
		t.Fatal(err)
	}
	command(t, ddptrain, flags...).refuses(1, "checkpoint.safetensors")
}
