package trainer_test

import (
	"encoding/json"
	"encoding/xml"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestUsageErrorsExitWithTwo(t *testing.T) {
	for args, words := range map[string]string{
		"trian":                             `unknown command "trian"`,
		"train extra":                       `"extra"`,
		"train --epochs 0":                  "from 1 to",
		"train --nproc -1":                  "--nproc",
		"train --model rnn":                 "use one of mlp",
		"train --lr NaN":                    "--lr",
		"train --bucket-cap -1":             "--bucket-cap",
		"train --bucket-cap 1MB --bucket a": "two ways",
		"train --checkpoint-every 5":        "needs --checkpoint",
		"train --checkpoint=":               "give a path",
		"train --model gpt":                 "trains on a text file",
		"predict --data x":                  `"checkpoint"`,
		"plan --world 5000":                 "from 1 to 4096",
		"plan --link fast":                  "such as 100mbit",
		"plan --model gpt --width 30":       "multiple of 4",
		"bench":                             "needs a command",
		"completion dos":                    `"dos"`,
	} {
		command(t, ddptrain, strings.Fields(args)...).refuses(2, words)
	}
}

func TestFailuresExitWithOneAndAreToldOnce(t *testing.T) {
	table := write(t, "trees.csv", trees())
	for words, flags := range map[string][]string{
		"absent.csv":                   {"--data", "absent.csv"},
		`line 152, column 2 ("girth")`: {"--data", write(t, "gap.csv", trees()+"oak,wide,1\n"), "--label", "species"},
		"cannot be written":            {"--report", "absent/run.html"},
		"would be overwritten":         {"--data", table, "--report", table},
		"no checkpoint can be saved":   {"--checkpoint", table},
		"lower --lr":                   {"--optimizer", "sgd", "--lr", "1e12"},
		"nothing":                      {"--bucket", "nothing"},
		"-tags gpu":                    {"--device", "cuda"},
	} {
		command(t, ddptrain, with(with(small, "--nproc", "2"), flags...)...).refuses(1, words)
	}
	command(t, ddptrain, "predict", "--checkpoint", ".", "--data", table).refuses(1, "there is no checkpoint")
	launched := command(t, ddprun, "--nproc", "2", "--", ddptrain, "train", "--data", "absent.csv")
	launched.expect(1)
	if _, last, _ := strings.Cut(launched.stderr.String(), "ddprun:"); !strings.Contains(last, "absent.csv") {
		t.Errorf("ddprun must show the cause last:\n%s", &launched.stderr)
	}
	malformed := command(t, ddptrain, small...)
	malformed.Env = append(malformed.Env, "RANK=first", "WORLD_SIZE=2")
	malformed.refuses(1, `"first"`)
}

func TestLogsAsJSON(t *testing.T) {
	job := command(t, ddptrain, with(small, "--nproc", "2", "--log-format", "json", "--log-level", "debug", "--checkpoint", "run")...)
	for line := range strings.Lines(job.expect(0) + job.stderr.String()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
	mustContain(t, job.stderr.String(), `"message":"saved"`)
}

func TestTraceHasEveryRank(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	train(t, "--nproc", "2", "--trace", path)
	var trace struct{ TraceEvents []struct{ PID int } }
	if err := json.Unmarshal([]byte(read(t, path)), &trace); err != nil {
		t.Fatal(err)
	}
	ranks := map[int]bool{}
	for _, event := range trace.TraceEvents {
		ranks[event.PID] = true
	}
	if len(ranks) != 2 {
		t.Errorf("the trace has ranks %v", ranks)
	}
}

func TestPlanPredictsAndDraws(t *testing.T) {
	type plan struct {
		Params    int
		StepMS    float64 `json:"predicted_step_ms"`
		Subgraphs []struct{ Params []string }
		Buckets   []struct {
			Bytes, Subgraph int
			Params          []string
		}
	}
	flags := []string{"plan", "--model", "gpt", "--width", "32", "--depth", "2", "--batch", "1", "--world", "4096", "--link", "1mbit", "--latency", "0"}
	job := command(t, ddptrain, with(flags, "--json", "--svg", "plan.svg", "--dot", "plan.dot")...)
	got, bytes := lastJSON[plan](t, job.expect(0)), 0
	for _, bucket := range got.Buckets {
		bytes += bucket.Bytes
		for _, name := range bucket.Params {
			if !slices.Contains(got.Subgraphs[bucket.Subgraph].Params, name) {
				t.Errorf("%s is in a bucket of subgraph %d, but not in that subgraph", name, bucket.Subgraph)
			}
		}
	}
	// Each rank sends its gradients twice, at a thousand bits a millisecond.
	if wire := 2 * 32 * float64(got.Params) / 1000; bytes < 4*got.Params || got.StepMS < 0.99*wire {
		t.Errorf("%+v is less than the wire needs, %.0f ms", got, wire)
	}
	var picture struct {
		Texts []string `xml:"g>text"`
	}
	if err := xml.Unmarshal([]byte(read(t, filepath.Join(job.Dir, "plan.svg"))), &picture); err != nil {
		t.Error(err)
	}
	mustContain(t, strings.Join(picture.Texts, "\n"), "gpt on 4096 ranks", "compute", "network", "forward", "all-reduce")
	mustContain(t, read(t, filepath.Join(job.Dir, "plan.dot")), "digraph", "head.weight")
	mustContain(t, command(t, ddptrain, with(flags, "--shard", "params")...).expect(0), "all-gather")
}

func TestPlanFollowsItsFlags(t *testing.T) {
	type plan struct {
		Hosts int
		Peak  int `json:"peak_memory_bytes"`
	}
	planned := func(flags string) plan {
		words := strings.Fields("plan --json --model gpt --width 64 --depth 4 --batch 2 --length 32 --world 8 " + flags)
		return lastJSON[plan](t, command(t, ddptrain, words...).expect(0))
	}
	plain, recomputed := planned(""), planned("--recompute")
	sharded, hybrid := planned("--ranks-per-host 2 --shard optimizer"), planned("--ranks-per-host 2 --shard optimizer --hybrid")
	if plain.Hosts != 8 || hybrid.Hosts != 4 || recomputed.Peak >= plain.Peak || hybrid.Peak <= sharded.Peak {
		t.Errorf("plain %+v, recomputed %+v, sharded %+v, hybrid %+v", plain, recomputed, sharded, hybrid)
	}
	command(t, ddptrain, "plan", "--width", "16", "--activation-limit", "1KiB").refuses(1, "the limit is 1024")
}

func TestBenchStepInEveryMode(t *testing.T) {
	type row struct {
		World, Params int
		StepMS        float64 `json:"step_ms"`
		CommMS        float64 `json:"comm_ms"`
		Loss          float64
	}
	rows := map[string]row{}
	for _, mode := range []string{"ddp", "serial", "nosync", "stock"} {
		output := command(t, ddptrain, "bench", "step", "--mode", mode, "--nproc", "2", "--width", "16", "--depth", "1", "--steps", "3").expect(0)
		if rows[mode] = lastJSON[row](t, output); rows[mode].World != 2 || rows[mode].Params != 785*16+17*10 || rows[mode].StepMS <= 0 {
			t.Errorf("%s: %s", mode, output)
		}
	}
	alone := rows["nosync"].Loss - rows["stock"].Loss
	if rows["ddp"].Loss != rows["serial"].Loss || rows["ddp"].Loss == rows["nosync"].Loss || alone*alone > 1e-6 || rows["nosync"].CommMS != 0 {
		t.Errorf("ddp must train as serial does, and nosync as stock: %+v", rows)
	}
}

func TestBenchTheModelsOfPackageNN(t *testing.T) {
	folder, _ := llamas(t)
	for flags, classes := range map[string]float64{
		"--model llama --width 128 --length 4 --other-lengths 2,3": 32000, "--model encoder --width 64 --length 12": 4,
		"--model mobilenet --side 16 --width 4": 10, "--model recsys --width 2": 2, "--from " + filepath.Join(folder, "untied"): 566,
	} {
		job := command(t, ddptrain, strings.Fields("bench step --nproc 2 --threads 1 --steps 2 --warmup 1 "+flags)...)
		if loss := lastJSON[result](t, job.expect(0)).Loss; !(math.Abs(loss-math.Log(classes)) < 0.6) {
			t.Errorf("%s: on noise the loss is %v, want about that of guessing", flags, loss)
		}
	}
}

func TestBenchTensorParallelFollowsOneRank(t *testing.T) {
	for _, model := range []string{"mlp", "gpt"} {
		loss := func(ranks string) float64 {
			job := command(t, ddptrain, "bench", "step", "--model", model, "--width", "16", "--depth", "2", "--batch", "4", "--steps", "3", "--nproc", ranks, "--tensor-parallel", ranks)
			return lastJSON[result](t, job.expect(0)).Loss
		}
		if one, two := loss("1"), loss("2"); one == 0 || math.Abs(one-two) > 1e-5 {
			t.Errorf("%s: one rank ends at loss %v, and two at %v", model, one, two)
		}
	}
}

func TestBenchAllReduce(t *testing.T) {
	long(t)
	mustContain(t, command(t, ddptrain, "bench", "allreduce", "--backend", "tcp").expect(0), `"bytes":4096,"median_us"`, `"bytes":104857600`)
}

func TestSmallCommands(t *testing.T) {
	for args, words := range map[string]string{
		"doctor": "Transport tcp", "version": "ddptrain version", "--version": "ddptrain version",
		"completion bash": "__start_ddptrain", "__complete train --shard o": "optimizer", "train --help": "Examples:",
	} {
		mustContain(t, command(t, ddptrain, strings.Fields(args)...).expect(0), words)
	}
}

// A workspace hides a missing requirement, and cgo a dependence on C.
func TestAModuleOutsideTheCheckout(t *testing.T) {
	long(t)
	root, _ := filepath.Abs(checkout)
	folder := t.TempDir()
	const module = "github.com/lockstep/lockstep"
	for name, content := range map[string]string{
		"go.mod":  fmt.Sprintf("module example.com/outside\n\ngo 1.26.0\n\nrequire %s v0.0.0\n\nreplace %[1]s => %q\n", module, root),
		"go.sum":  read(t, filepath.Join(root, "go.sum")),
		"main.go": read(t, filepath.Join("testdata", "outside", "main.go")),
	} {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	build := command(t, "go", "build", "-mod=mod", "-o", "outside", ".")
	build.Dir, build.Env = folder, append(build.Env, "GOWORK=off", "CGO_ENABLED=0")
	build.expect(0)
	mustContain(t, command(t, ddprun, "--nproc", "2", "--", filepath.Join(folder, "outside")).expect(0), "rank 0: [1.5 1.5]", "rank 1: [1.5 1.5]")
}
