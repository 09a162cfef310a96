package huggingface

import (
	"cmp"
	"compress/gzip"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
)

type tokenizerCase struct {
	File           json.RawMessage
	Texts, Decoded []string
	IDs            [][]int32
}

// tokenizerCases reads what testdata/make_tokenizers.py wrote. To check more
// texts, write them elsewhere and name that file in LOCKSTEP_TOKENIZER_CASES.
func tokenizerCases(t *testing.T) (cases map[string]tokenizerCase) {
	file, err := os.Open(cmp.Or(os.Getenv("LOCKSTEP_TOKENIZER_CASES"), "testdata/tokenizers.json.gz"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	unpacked, err := gzip.NewReader(file)
	if err == nil {
		err = json.NewDecoder(unpacked).Decode(&cases)
	}
	if err != nil || len(cases) == 0 {
		t.Fatal(len(cases), "cases:", err)
	}
	return cases
}

func TestTokensAreThoseOfTheTokenizersPackage(t *testing.T) {
	for name, c := range tokenizerCases(t) {
		tokenizer, err := ParseTokenizer(c.File)
		if err != nil {
			t.Fatal(name, err)
		}
		for i, text := range c.Texts {
			if got, err := tokenizer.Encode(text); err != nil || !slices.Equal(got, c.IDs[i]) {
				t.Errorf("%s: %q gives\n%v, %v; want\n%v", name, text, got, err, c.IDs[i])
			}
			var ids []int
			for _, id := range c.IDs[i] {
				ids = append(ids, int(id))
			}
			if got := tokenizer.Decode(ids); got != c.Decoded[i] {
				t.Errorf("%s: %v spells %q, want %q", name, ids, got, c.Decoded[i])
			}
		}
	}
}

func TestOtherTokenizersAreRefusedByName(t *testing.T) {
	file := string(tokenizerCases(t)["llama3"].File)
	for want, swap := range map[string][2]string{
		`the model "Unigram"`:                {`"BPE"`, `"Unigram"`},
		`pre_tokenizer "Split Contiguous"`:   {`"Isolated"`, `"Contiguous"`},
		`normalizer "Precompiled"`:           {`"normalizer": null`, `"normalizer": {"type": "Precompiled"}`},
		`post_processor "RobertaProcessing"`: {`"TemplateProcessing"`, `"RobertaProcessing"`},
		`end_of_word_suffix "</w>"`:          {`"end_of_word_suffix": null`, `"end_of_word_suffix": "</w>"`},
		"single_word":                        {`"single_word": false`, `"single_word": true`},
		"not in its vocabulary":              {`"merges": [`, `"merges": ["no such", `},
	} {
		if _, err := ParseTokenizer([]byte(strings.Replace(file, swap[0], swap[1], 1))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
