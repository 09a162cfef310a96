package checkpoint_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// tensorsIn reads a file with the library alone.
func tensorsIn(t *testing.T, path string) map[string]safetensors.TensorView {
	t.Helper()
	file, err := safetensors.Deserialize(must(os.ReadFile(path)))
	ok(t, err)
	views := map[string]safetensors.TensorView{}
	for _, named := range file.Tensors() {
		views[named.Name] = named.TensorView
	}
	return views
}

func asTorch(opts ...checkpoint.Option) []checkpoint.Option {
	squeezed := checkpoint.WithSqueezed(func(name string) bool { return strings.HasSuffix(name, ".b") })
	return slices.Concat(fromTorch(nil), opts, []checkpoint.Option{squeezed})
}

func TestSaveWeightsAsPyTorchHoldsThem(t *testing.T) {
	const width = 100_003 // several pieces
	dir, r := t.TempDir(), spec{width: width, inPlan: true}.start(t)
	want := r.weights()
	ok(t, checkpoint.SaveWeights(dir, r.Machine, asTorch(checkpoint.WithEdit(func(name string, values []float32) error {
		if name == "l0.w" {
			values[1] = 42
		}
		return nil
	}))...))
	wantClose(t, r.weights(), want, 0)

	views := tensorsIn(t, filepath.Join(dir, "model.safetensors"))
	shapes := map[string][]uint64{"0.weight": {width, 3}, "0.bias": {width}, "2.weight": {2, width}, "2.bias": {2}}
	if !maps.EqualFunc(views, shapes, func(v safetensors.TensorView, shape []uint64) bool { return slices.Equal(v.Shape(), shape) }) {
		t.Fatalf("the file has %v, in other shapes than %v", slices.Collect(maps.Keys(views)), shapes)
	}
	want[1] = 42
	for i, x := range prim.As[float32](slices.Clone(views["0.weight"].Data())) {
		if float64(x) != want[i%3*width+i/3] {
			t.Fatalf("element %d is %v, want %v", i, x, want[i%3*width+i/3])
		}
	}
	loaded := spec{width: width, seed: 5}.start(t)
	ok(t, checkpoint.LoadWeights(dir, loaded.Machine, asTorch()...))
	wantClose(t, loaded.weights(), want, 0)
}

func TestSaveWeightsRoundsToNearestEven(t *testing.T) {
	path, n := tempPath(t), newNet(t, 0).start()
	for fileType, ulp := range map[checkpoint.Type]float64{checkpoint.Float16: 0x1p-10, checkpoint.BFloat16: 0x1p-7, checkpoint.Float32: 0x1p-23} {
		head := n.head.Value().Data().([]float64)
		copy(head, []float64{1 + ulp/2, 1 + 1.5*ulp, -1 - 0.75*ulp})
		ok(t, checkpoint.SaveWeights(path, n.vm, checkpoint.WithType(fileType)))
		ok(t, checkpoint.LoadWeights(path, n.vm))
		wantClose(t, head[:3], []float64{1, 1 + 2*ulp, -1 - ulp}, 0)
	}
}

func TestSaveWeightsRefusesBadInput(t *testing.T) {
	path, n := tempPath(t), newNet(t, 0).start()
	n.head.Value().Data().([]float64)[2] = 70_000
	all := func(string) bool { return true }
	for want, opt := range map[string]checkpoint.Option{
		"too large for F16":       checkpoint.WithType(checkpoint.Float16),
		"none of Float16":         checkpoint.WithType("int8"),
		"only a matrix":           checkpoint.WithTransposed(all),
		"both be saved as":        checkpoint.WithNames(func(string) string { return "w" }),
		"nothing would be saved":  checkpoint.WithNames(func(string) string { return "" }),
		"WithEdit takes only flo": checkpoint.WithEdit(func(string, []float32) error { return nil }),
	} {
		wantError(t, checkpoint.SaveWeights(path, n.vm, opt), want)
	}
	refusal := errors.New("no")
	if err := checkpoint.SaveWeights(path, spec{}.start(t).Machine, checkpoint.WithEdit(func(string, []float32) error { return refusal })); !errors.Is(err, refusal) {
		t.Errorf("got the error %v", err)
	}
	if left := filesIn(t, filepath.Dir(path)); left != nil {
		t.Errorf("the refused saves left %v", left)
	}
}

func TestOnlyTrainedWeightsFromShards(t *testing.T) {
	dir := filepath.Join(ddptest.TempDir(t), "adapter") + string(filepath.Separator)
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		start := func(seed float64) *net {
			n := newNet(t, seed)
			n.params = n.params[1:]
			return n.start(ddp.WithFrozen(n.body), ddp.WithOptimizer(adam()), ddp.WithSharding(ddp.ShardParams))
		}
		saved, loaded := start(0).train(0, 3), start(1)
		ok(t, checkpoint.SaveWeights(dir, saved.vm, checkpoint.WithTrainedOnly()))
		if names := slices.Sorted(maps.Keys(tensorsIn(t, dir+"model.safetensors"))); !slices.Equal(names, []string{"gain", "head"}) {
			t.Errorf("the file has %q", names)
		}
		wantError(t, checkpoint.LoadWeights(dir, loaded.vm), `no tensor "body"`)
		ok(t, checkpoint.LoadWeights(dir, loaded.vm, checkpoint.WithTrainedOnly()))
		wantClose(t, loaded.weights(), slices.Concat(zoo.Floats(wave(1, 4, 4)), saved.weights()[16:]), 0)
	})
}

const (
	indexName = "model.safetensors.index.json"
	shardOne  = "model-00001-of-00002.safetensors"
	shardTwo  = "model-00002-of-00002.safetensors"
	index     = `{"metadata": {"total_size": 264}, "weight_map": {"body": "` + shardOne + `", "gain": "` + shardTwo + `", "head": "` + shardTwo + `"}}`
)

func writeShards(t *testing.T, dir string, from *net) {
	for shard, names := range [][]string{{"body"}, {"head", "gain"}} {
		ok(t, checkpoint.SaveWeights(filepath.Join(dir, []string{shardOne, shardTwo}[shard]), from.vm, checkpoint.WithNames(func(name string) string {
			return map[bool]string{true: name}[slices.Contains(names, name)]
		})))
	}
	if from.vm.Rank() == 0 {
		ok(t, os.WriteFile(filepath.Join(dir, indexName), []byte("\ufeff"+index), 0o600))
	}
}

func TestLoadWeightsFromAShardedFolder(t *testing.T) {
	dir := ddptest.TempDir(t)
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		saved := newNet(t, 0).start()
		writeShards(t, dir, saved)
		for _, path := range []string{dir, filepath.Join(dir, indexName)} {
			n := newNet(t, 1).start(ddp.WithOptimizer(adam()), ddp.WithSharding(ddp.ShardParams))
			ok(t, checkpoint.LoadWeights(path, n.vm))
			wantClose(t, n.weights(), saved.weights(), 0)
		}
	})
}

func TestBrokenFolderNamesTheCauseAndChangesNothing(t *testing.T) {
	saved, n := newNet(t, 0).start(), newNet(t, 1).start()
	before := n.weights()
	const removed = "\x00"
	for want, changes := range map[string]map[string]string{
		"shard that cannot be read": {shardTwo: removed},
		"not their index":           {indexName: removed},
		"git lfs pull":              {shardTwo: "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 264\n"},
		"truncated":                 {shardOne: ""},
		"not an index":              {indexName: index[:40]},
		"no weight_map":             {indexName: "{}"},
		"UTF-16":                    {indexName: "\xff\xfe{\x00}\x00"},
		"outside its directory":     {indexName: strings.Replace(index, shardOne, "../"+shardOne, 1)},
		"does not have it":          {indexName: strings.Replace(index, "gain", "bias", 1)},
		"save them again":           {indexName: removed, shardOne: removed, shardTwo: removed, "pytorch_model.bin": "PK\x03\x04...."},
	} {
		dir := t.TempDir()
		writeShards(t, dir, saved)
		for name, content := range changes {
			if content == removed {
				ok(t, os.Remove(filepath.Join(dir, name)))
			} else {
				ok(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
			}
		}
		err := checkpoint.LoadWeights(dir, n.vm)
		if wantError(t, err, want); errors.Is(err, fs.ErrNotExist) != (want == "save them again") {
			t.Errorf("%v is taken for the wrong kind of error", err)
		}
		wantClose(t, n.weights(), before, 0)
	}
}

func TestPyTorchLoadsSavedWeights(t *testing.T) {
	python := os.Getenv("LOCKSTEP_PYTHON")
	if python == "" || exec.Command(python, "-c", "import torch").Run() != nil {
		t.Skip("set LOCKSTEP_PYTHON to a Python that has safetensors and torch")
	}
	path, r := tempPath(t), spec{}.start(t).train(2)
	ok(t, checkpoint.SaveWeights(path, r.Machine, asTorch(checkpoint.WithType(checkpoint.BFloat16))...))
	const script = `
import sys, torch, safetensors.torch
model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
model.load_state_dict(safetensors.torch.load_file(sys.argv[1]))
print(model(torch.tensor([[1, -2, 3], [0.5, 0, -1]])).flatten().tolist())`
	var got []float64
	ok(t, json.Unmarshal(must(exec.Command(python, "-c", script, path).Output()), &got))
	ok(t, checkpoint.LoadWeights(path, r.Machine, asTorch()...))
	ok(t, r.Machine.Evaluate())
	wantClose(t, got, zoo.Floats(r.output), math.Ldexp(1, -20))
}
