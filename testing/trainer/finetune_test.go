package trainer_test

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// llamas returns the folder that testdata/llama/make.py filled, and what
// transformers made of each model in it.
func llamas(t *testing.T) (folder string, expected map[string]struct {
	Before, After        float64
	Prompt, Continuation string
},
) {
	folder, _ = filepath.Abs(filepath.Join("testdata", "llama"))
	if err := json.Unmarshal([]byte(read(t, filepath.Join(folder, "expected.json"))), &expected); err != nil || len(expected) == 0 {
		t.Fatal(expected, err)
	}
	return folder, expected
}

func tune(t *testing.T, from string, flags ...string) *process {
	folder, _ := llamas(t)
	return command(t, ddptrain, with([]string{"train", "--from", from, "--data", filepath.Join(folder, "text.txt"), "--length", "16", "--threads", "1", "--json"}, flags...)...)
}

func copyOf(t *testing.T, model string) string {
	folder, _ := llamas(t)
	copied := filepath.Join(t.TempDir(), model)
	if err := os.CopyFS(copied, os.DirFS(filepath.Join(folder, model))); err != nil {
		t.Fatal(err)
	}
	return copied
}

func TestAStepOfFineTuningIsThatOfTransformers(t *testing.T) {
	folder, expected := llamas(t)
	for name, want := range expected {
		for _, flags := range []string{"--batch 40", "--nproc 2 --batch 7 --accumulate 3 --shard params --recompute"} {
			got := tune(t, filepath.Join(folder, name), strings.Fields("--optimizer sgd --lr 0.5 --epochs 1 "+flags)...).result()
			if got.Steps != 1 || math.Abs(got.BaselineLoss-want.Before) > 2e-5 || math.Abs(got.TestLoss-want.After) > 2e-5 {
				t.Errorf("%s, %s: got %+v, want %+v", name, flags, got, want)
			}
		}
	}
}

func TestTheContinuationIsThatOfTransformers(t *testing.T) {
	folder, expected := llamas(t)
	predict := func(from, prompt string, flags ...string) *process {
		return command(t, ddptrain, with([]string{"predict", "--from", from, "--data", write(t, "prompt", prompt)}, flags...)...)
	}
	for name, want := range expected {
		if got := predict(filepath.Join(folder, name), want.Prompt, "--tokens", "20").expect(0); got != want.Continuation+"\n" {
			t.Errorf("%s writes %q, want %q", name, got, want.Continuation)
		}
	}
	from := copyOf(t, "tied")
	predict(from, "The cat", "--tokens", "64").refuses(1, "lower --tokens")
	predict(from, "").refuses(1, "is empty")
	// With "]" for its end token, the model stops at the first that it writes.
	var tokenizer struct {
		Model struct{ Vocab map[string]int }
	}
	if err := json.Unmarshal([]byte(read(t, filepath.Join(from, "tokenizer.json"))), &tokenizer); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(from, "generation_config.json"), fmt.Appendf(nil, `{"eos_token_id": [2, %d]}`, tokenizer.Model.Vocab["]"]), 0o600); err != nil {
		t.Fatal(err)
	}
	want, _, stops := strings.Cut(expected["tied"].Continuation, "]")
	if got := predict(from, expected["tied"].Prompt).expect(0); !stops || strings.TrimRight(got, "]\n") != want || strings.Contains(got, "]]") {
		t.Errorf("got %q, want it to stop after %q", got, want)
	}
}

func TestAnExportIsTheModelThatWasTrained(t *testing.T) {
	folder, _ := llamas(t)
	for flags, c := range map[string]struct {
		model     string
		tolerance float64
	}{
		"--optimizer adamw":                   {"tied", 2e-5},
		"--lora 3":                            {"untied", 2e-5},
		"--lora 2 --shard params":             {"tied", 2e-5},
		"--lora 2 --export-type bfloat16":     {"tied", 2e-2},
		"--shard optimizer --report run.html": {"untied", 2e-5},
	} {
		export := filepath.Join(t.TempDir(), "new", "tuned")
		got := tune(t, filepath.Join(folder, c.model), with(strings.Fields(flags), "--nproc", "2", "--lr", "0.01", "--export", export)...).result()
		again := tune(t, export, "--steps", "1").result()
		if got.TestLoss > got.BaselineLoss-0.3 || math.Abs(again.BaselineLoss-got.TestLoss) > c.tolerance {
			t.Errorf("%s: trained to %+v, but the export has the loss %v", flags, got, again.BaselineLoss)
		}
		if weights := read(t, filepath.Join(export, "model.safetensors")); strings.Contains(weights, "lora") {
			t.Errorf("%s: the export holds adapters", flags)
		}
	}
}

func TestFineTuningResumes(t *testing.T) {
	from := copyOf(t, "untied")
	flags := []string{"--nproc", "2", "--lora", "2", "--export", t.TempDir()}
	want := tune(t, from, flags...).result()
	exported := filepath.Join(flags[5], "model.safetensors")
	weights := read(t, exported)
	flags = with(flags, "--checkpoint", t.TempDir())
	tune(t, from, with(flags, "--steps", "4")...).result()
	if got := tune(t, from, flags...).result(); got != want || read(t, exported) != weights {
		t.Errorf("got %+v, want %+v and the same export", got, want)
	}
	tune(t, from, with(flags, "--lora", "3")...).refuses(1, "--lora 2 (now 3)")
	tune(t, from, with(flags, "--length", "8")...).refuses(1, "--length 16 (now 8)")
	tune(t, flags[5], "--nproc", "2", "--lora", "2", "--checkpoint", flags[7]).refuses(1, "another model in --from")
	command(t, ddptrain, "predict", "--checkpoint", flags[7], "--data", exported).refuses(1, "--export DIR")
}

func TestAnExportFolderServesOneJobAtATime(t *testing.T) {
	from, export, folder := copyOf(t, "tied"), t.TempDir(), t.TempDir()
	first := tune(t, from, "--epochs", "50000", "--export", export, "--checkpoint", folder).start()
	awaitSave(folder)
	tune(t, from, "--export", export).refuses(1, "another --export folder")
	first.kill()
	tune(t, from, "--export", export).result()
}

func TestWhatCannotBeFineTunedIsNamed(t *testing.T) {
	for words, swap := range map[string][2]string{
		`model_type "qwen2"`:                           {`"llama"`, `"qwen2"`},
		`architecture "LlamaForSequenceClassification`: {"ForCausalLM", "ForSequenceClassification"},
		`hidden_act "gelu"`:                            {`"silu"`, `"gelu"`},
		`rope_type "yarn"`:                             {`"llama3"`, `"yarn"`},
		`quantization_config "gptq"`:                   {"{", `{"quantization_config": {"quant_method": "gptq"},`},
		`partial_rotary_factor "0.5"`:                  {"{", `{"partial_rotary_factor": 0.5,`},
		"num_key_value_heads, 3":                       {`"num_key_value_heads": 2`, `"num_key_value_heads": 3`},
		"model.layers.0.mlp.gate_proj.weight\" is BF":  {`"intermediate_size": 24`, `"intermediate_size": 25`},
		"has no tensor \"lm_head.weight\"":             {`"tie_word_embeddings": true`, `"tie_word_embeddings": false`},
		"max_position_embeddings":                      {`"max_position_embeddings": 64`, `"max_position_embeddings": 8`},
		"vocab_size":                                   {`"vocab_size": 5`, `"vocab_size": 1`},
	} {
		from := copyOf(t, "tied")
		config := filepath.Join(from, "config.json")
		if err := os.WriteFile(config, []byte(strings.Replace(read(t, config), swap[0], swap[1], 1)), 0o600); err != nil {
			t.Fatal(err)
		}
		tune(t, from).refuses(1, words)
	}
	from := copyOf(t, "tied")
	tune(t, from, "--export", from).refuses(1, "is the model to start from")
	tune(t, from, "--export", copyOf(t, "untied")).refuses(1, "did not export")
	tune(t, from, "--data", write(t, "latin1.txt", "one\nd\xe9j\xe0 vu")).refuses(1, "line 2 is not UTF-8")
	tune(t, from, "--width", "8").refuses(2, "--from decides the model")
	tune(t, t.TempDir()).refuses(1, "config.json")
	command(t, ddptrain, "train", "--lora", "4").refuses(2, "give --from")
}
