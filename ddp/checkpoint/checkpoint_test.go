package checkpoint_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func tempPath(t *testing.T) string { return filepath.Join(t.TempDir(), "run.safetensors") }

func TestResumesWithEitherPlaceForTheOptimizer(t *testing.T) {
	path := tempPath(t)
	for _, s := range []spec{{noisy: true}, {noisy: true, inPlan: true, double: true}, {sgd: true}, {width: 100_001, inPlan: true}} {
		for _, steps := range []int{0, 3} {
			saved := s.start(t).train(steps)
			ok(t, saved.Optimizer.SetLearningRate(0.01))
			saved.save(path)
			other := s
			other.seed, other.inPlan = 7, !s.inPlan
			loaded := other.start(t).train(1)
			ok(t, loaded.load(path))
			wantSameRun(t, loaded, saved, 0)
		}
	}
}

// The fixture is what the first release wrote after three steps, and must always load.
func TestReadsFormat1(t *testing.T) {
	loaded := spec{seed: 9, noisy: true}.start(t)
	metadata, err := checkpoint.Load("testdata/format1.safetensors", loaded.Run)
	ok(t, err)
	if metadata["model"] != "fixture" {
		t.Errorf("the metadata is %v", metadata)
	}
	saved := spec{seed: 1, noisy: true}.start(t).train(3)
	ok(t, saved.Optimizer.SetLearningRate(0.05))
	wantSameRun(t, loaded, saved, 1e-4) // CPUs round differently
}

func TestMetadata(t *testing.T) {
	r, path := spec{}.start(t), filepath.Join(t.TempDir(), "new", "folder", "run.safetensors")
	want := map[string]string{"model": "mlp", "": "<é>\n\"", `a"lockstep.crc32c`: "00000000"}
	ok(t, checkpoint.Save(path, r.Run, want))
	wantError(t, checkpoint.Save(path, r.Run, map[string]string{"lockstep.mine": ""}), "lockstep.mine", "reserved")
	wantError(t, checkpoint.Save(path, r.Run, map[string]string{"binary": "\xff"}), "binary", "UTF-8")
	wantError(t, checkpoint.Save(path, r.Run, map[string]string{"long": strings.Repeat("x", 16<<20)}), "less metadata")
	read, err := checkpoint.ReadMetadata(filepath.Dir(path))
	ok(t, err)
	loaded, err := checkpoint.Load(path, checkpoint.Run{Machine: r.Machine})
	ok(t, err)
	if !maps.Equal(read, want) || !maps.Equal(loaded, want) {
		t.Errorf("read %q and loaded %q, want %q", read, loaded, want)
	}
}

func TestSaveRefusesBadInput(t *testing.T) {
	r, planned, dir := spec{}.start(t), spec{inPlan: true}.start(t), t.TempDir()
	path := filepath.Join(dir, "run.safetensors")
	save := func(run checkpoint.Run) error { return checkpoint.Save(path, run, nil) }
	wantError(t, save(checkpoint.Run{}), "machine is nil")
	wantError(t, save(checkpoint.Run{Machine: planned.Machine, Optimizer: r.Optimizer}), "not the optimizer")
	wantError(t, save(checkpoint.Run{Machine: r.Machine, Optimizer: planned.Optimizer}), "another machine")
	wantError(t, save(spec{last: "l0.b"}.start(t).Run), `"l0.b"`, "WithName")
	wantError(t, checkpoint.Save(dir, r.Run, nil), "regular file")
	ok(t, r.Machine.Accumulate())
	wantError(t, save(r.Run), "ccumulat")
	if left := filesIn(t, dir); left != nil {
		t.Errorf("refused saves left %v", left)
	}
}

func TestUnsuitableFileChangesNothing(t *testing.T) {
	full, bare, noisy := tempPath(t), tempPath(t), tempPath(t)
	saved := spec{}.start(t).train(3)
	saved.save(full)
	ok(t, checkpoint.Save(bare, checkpoint.Run{Machine: saved.Machine}, nil))
	spec{noisy: true}.start(t).train(1).save(noisy)
	for _, c := range []struct {
		path     string
		spec     spec
		mentions []string
	}{
		{full, spec{width: 6}, []string{"F32[", "5]", "6]"}},
		{full, spec{double: true}, []string{"F32", "F64"}},
		{full, spec{last: "other"}, []string{`no tensor "other"`}},
		{full, spec{sgd: true}, []string{"adam", "sgd"}},
		{full, spec{samples: 11}, []string{"10 samples", "11"}},
		{bare, spec{inPlan: true}, []string{"no optimizer", "no sampler"}},
		{noisy, spec{}, []string{"which the model does not"}},
		{"testdata/pytorch.safetensors", spec{}, []string{"not a checkpoint", "LoadWeights"}},
	} {
		c.spec.seed = 4
		r := c.spec.start(t).train(1)
		wantError(t, r.load(c.path), append(c.mentions, c.path)...)
		wantSameRun(t, r, c.spec.start(t).train(1), 0)
	}
}

func TestAnyDamageIsFoundAndChangesNothing(t *testing.T) {
	path := tempPath(t)
	spec{width: 2, sgd: true}.start(t).train(2).save(path)
	good, err := os.ReadFile(path)
	ok(t, err)
	s := spec{width: 2, sgd: true, seed: 3}
	r := s.start(t)
	refused := func(damaged []byte, mentions ...string) {
		t.Helper()
		ok(t, os.Remove(path)) // since some file systems sync a file that is overwritten
		ok(t, os.WriteFile(path, damaged, 0o600))
		wantError(t, r.load(path), append(mentions, path)...)
		wantError(t, checkpoint.LoadWeights(path, r.Machine), append(mentions, path)...)
	}
	for i := 0; i < len(good) && !t.Failed(); i++ {
		flipped := slices.Clone(good)
		flipped[i] ^= 1 << (i % 8)
		refused(flipped)
		refused(good[:i], "truncated")
	}
	refused(append(slices.Clone(good), 0), "corrupt")
	refused(bytes.Replace(good, []byte(`format":"1"`), []byte(`format":"3"`), 1), "newer")
	wantSameRun(t, r, s.start(t), 0)
}

func TestLatest(t *testing.T) {
	dir, r := filepath.Join(t.TempDir(), "runs"), spec{}.start(t)
	wantNone := func() {
		t.Helper()
		if _, err := checkpoint.Latest(dir); !errors.Is(err, fs.ErrNotExist) || !errors.Is(r.load(dir), fs.ErrNotExist) {
			t.Errorf("with no checkpoint, Latest gives %v and Load %v", err, r.load(dir))
		}
	}
	wantNone()
	ok(t, os.CopyFS(dir, os.DirFS("testdata")))
	ok(t, os.Remove(filepath.Join(dir, "format1.safetensors")))
	ok(t, os.Remove(filepath.Join(dir, "format2.safetensors")))
	wantNone()

	r.train(9).save(filepath.Join(dir, "9.safetensors"))
	r.train(1).save(filepath.Join(dir, "10.safetensors"))
	spec{}.start(t).save(filepath.Join(dir, "written-last.safetensors"))
	if path, err := checkpoint.Latest(dir); err != nil || filepath.Base(path) != "10.safetensors" {
		t.Errorf("the latest is %q (%v), want 10.safetensors", path, err)
	}
	ok(t, os.Truncate(filepath.Join(dir, "10.safetensors"), 100))
	err := r.load(dir)
	if wantError(t, err, "10.safetensors", "truncated"); errors.Is(err, fs.ErrNotExist) {
		t.Error("a damaged checkpoint passes for none")
	}
}

var torchNames = map[string]string{"l0.w": "0.weight", "l0.b": "0.bias", "l1.w": "2.weight", "l1.b": "2.bias"}

func fromTorch(except map[string]string) []checkpoint.Option {
	names := maps.Clone(torchNames)
	maps.Copy(names, except)
	return []checkpoint.Option{
		checkpoint.WithNames(func(name string) string { return names[name] }),
		checkpoint.WithTransposed(func(name string) bool { return strings.HasSuffix(name, ".w") }),
	}
}

func TestLoadWeightsFromPyTorch(t *testing.T) {
	const path = "testdata/pytorch.safetensors"
	metadata, err := checkpoint.ReadMetadata(path)
	ok(t, err)
	var want []float64
	ok(t, json.Unmarshal([]byte(metadata["output"]), &want))
	for s, tolerance := range map[spec]float64{{double: true}: 1e-14, {inPlan: true}: 1e-6} {
		r := s.start(t).train(1)
		ok(t, checkpoint.LoadWeights(path, r.Machine, fromTorch(nil)...))
		ok(t, r.Machine.Evaluate())
		wantClose(t, zoo.Floats(r.output), want, tolerance)
	}

	r := spec{}.start(t)
	before := r.weights()
	load := func(opts ...checkpoint.Option) error { return checkpoint.LoadWeights(path, r.Machine, opts...) }
	wantError(t, load(), `no tensor "l`, "0.weight", "WithNames")
	wantError(t, load(fromTorch(nil)[0]), ".weight", "WithTransposed")
	wantError(t, load(fromTorch(map[string]string{"l1.b": "0.bias"})...), "BF16[5]", "F32[1 2]")
	wantError(t, load(fromTorch(map[string]string{"l1.b": "counts"})...), "I64", "floating-point")
	wantError(t, load(fromTorch(map[string]string{"l1.b": "huge"})...), "1e+300", "too large")
	wantError(t, load(fromTorch(map[string]string{"l1.w": "2.bias"})...), "only a matrix")
	wantError(t, load(checkpoint.WithNames(func(string) string { return "" })), "nothing")
	wantClose(t, r.weights(), before, 0)

	ok(t, load(fromTorch(map[string]string{"l0.w": ""})...))
	if after := r.weights(); !slices.Equal(after[:15], before[:15]) || after[15] == before[15] {
		t.Errorf("loading all but the first 15 weights turned %v into %v", before, after)
	}
}

// These tensors take several pieces each.
func TestLoadWeightsConvertsAndTransposesInPieces(t *testing.T) {
	const width = 200_003
	path, saved, r := tempPath(t), spec{width: width, double: true, seed: 1}.start(t), spec{width: width}.start(t)
	saved.save(path)
	ok(t, checkpoint.LoadWeights(path, r.Machine))
	wantClose(t, r.weights(), saved.weights(), 1e-7)

	first, stored := zoo.Floats(saved.params[0].Value()), make([]float64, 3*width)
	for i, x := range first {
		stored[i%width*3+i/width] = x + 1
		first[i]++
	}
	view, err := safetensors.NewTensorView(safetensors.F64, []uint64{width, 3}, prim.Bytes(stored))
	ok(t, err)
	file, err := safetensors.Serialize(map[string]safetensors.TensorView{"0.weight": view}, nil)
	ok(t, err)
	ok(t, os.WriteFile(path, file, 0o600))
	for into, tolerance := range map[*run]float64{saved: 0, r: 2e-7} {
		ok(t, checkpoint.LoadWeights(path, into.Machine, fromTorch(map[string]string{"l0.b": "", "l1.w": "", "l1.b": ""})...))
		wantClose(t, into.weights()[:3*width], first, tolerance)
	}
}

func TestOnlyRank0NeedsTheFiles(t *testing.T) {
	dir := ddptest.TempDir(t)
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		path := ""
		if group.Rank() == 0 {
			path = filepath.Join(dir, "run.safetensors")
		}
		sameEverywhere := func(err error, mentions ...string) {
			t.Helper()
			wantError(t, err, mentions...)
			own, roots := make([]byte, 1000), make([]byte, 1000)
			copy(own, err.Error())
			copy(roots, own)
			if ok(t, allreduce.Broadcast(context.Background(), group, roots, 0)); !bytes.Equal(own, roots) {
				t.Errorf("got %q, but rank 0 got %q", err, bytes.TrimRight(roots, "\x00"))
			}
		}
		saved, loaded := spec{noisy: true}.start(t).train(2), spec{noisy: true, seed: 2, inPlan: true}.start(t)
		err := loaded.load(path)
		if sameEverywhere(err, "run.safetensors"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%v does not match fs.ErrNotExist", err)
		}
		ok(t, checkpoint.Save(path, saved.Run, map[string]string{"from": []string{"zero", "one", "two"}[group.Rank()]}))
		sameEverywhere(checkpoint.Save(filepath.Join(path, "under a file"), saved.Run, nil), "under a file")
		sameEverywhere(spec{noisy: true, samples: 10 + group.Rank()/2}.start(t).load(path), "rank 2", "11")
		sameEverywhere(checkpoint.LoadWeights(path, loaded.Machine, checkpoint.WithNames(func(name string) string {
			return map[bool]string{true: name}[group.Rank() != 1 || name == "l0.w"]
		})), "rank 1", "same parts")

		metadata, err := checkpoint.Load(path, loaded.Run)
		if ok(t, err); metadata["from"] != "zero" {
			t.Errorf("the metadata is %v, want rank 0's", metadata)
		}
		wantSameRun(t, loaded, saved, 0)
	})
}

func TestPythonOpensIt(t *testing.T) {
	python := os.Getenv("LOCKSTEP_PYTHON")
	if python == "" {
		t.Skip("set LOCKSTEP_PYTHON to a Python that has safetensors and numpy")
	}
	path, r := tempPath(t), spec{noisy: true}.start(t).train(2)
	ok(t, checkpoint.Save(path, r.Run, map[string]string{"note": "é"}))
	const script = `
import json, sys, safetensors
with safetensors.safe_open(sys.argv[1], "np") as file:
    print(json.dumps({"Tensors": {k: file.get_tensor(k).flatten().tolist() for k in file.keys()}, "Metadata": file.metadata()}))`
	command := exec.Command(python, "-c", script, path)
	command.Stderr = os.Stderr
	text, err := command.Output()
	ok(t, err)
	var seen struct {
		Tensors  map[string][]float64
		Metadata map[string]string
	}
	ok(t, json.Unmarshal(text, &seen))
	for _, p := range r.params {
		wantClose(t, seen.Tensors[p.Name()], zoo.Floats(p.Value()), 0)
	}
	if len(seen.Tensors["optimizer/l0.w/exp_avg_sq"]) != 15 || seen.Metadata["note"] != "é" || seen.Metadata["lockstep.format"] != "1" {
		t.Errorf("Python saw %s", text)
	}
}
