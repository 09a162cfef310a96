package huggingface

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	encoding "golang.org/x/text/encoding/unicode"
)

// Tokenizer runs a tokenizer.json of the BPE family, as the tokenizers package
// does: it takes out the added tokens, normalises the rest, splits that into
// words, and merges each word's characters. It is not safe for concurrent use.
type Tokenizer struct {
	// raw are the added tokens that are found before normalising, and normal the others.
	raw, normal addedTokens
	normalize   func(string) string
	split       splitter
	bpe         *bpe
	// before and after are put around every text, such as a token that begins it.
	before, after []int32
	spell         func(token string) string
	// tokens is by id. A special token is empty, since it is no part of a text.
	tokens map[int32]string
	isByte map[int32]bool
}

type addedToken struct {
	ID                                  int32
	Content                             string
	Special, Normalized, Lstrip, Rstrip bool
	SingleWord                          bool `json:"single_word"`
}

// ParseTokenizer reads a tokenizer.json, and names any part of it that it cannot run.
func ParseTokenizer(text []byte) (t *Tokenizer, err error) {
	var file struct {
		AddedTokens         []addedToken `json:"added_tokens"`
		Normalizer, Decoder *stage
		PreTokenizer        *stage `json:"pre_tokenizer"`
		PostProcessor       *stage `json:"post_processor"`
		Model               json.RawMessage
	}
	if err := json.Unmarshal(text, &file); err != nil {
		return nil, err
	}
	t = &Tokenizer{tokens: map[int32]string{}, isByte: map[int32]bool{}}
	if t.bpe, err = parseBPE(file.Model); err != nil {
		return nil, err
	}
	var errs [4]error
	t.normalize, errs[0] = file.Normalizer.normalizer()
	t.split, errs[1] = file.PreTokenizer.splitter()
	t.before, t.after, errs[2] = file.PostProcessor.template()
	t.spell, errs[3] = file.Decoder.speller()
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	for token, id := range t.bpe.Vocab {
		t.tokens[id] = t.spell(token)
		if len(t.tokens[id]) == 1 && byteToken.MatchString(token) {
			t.isByte[id] = true
		}
	}
	if err := t.add(file.AddedTokens); err != nil {
		return nil, err
	}
	for id := range t.tokens {
		if id < 0 {
			return nil, fmt.Errorf("it has the id %d", id)
		}
	}
	for _, id := range slices.Concat(t.before, t.after) {
		if _, known := t.tokens[id]; !known {
			return nil, fmt.Errorf("its post_processor adds the id %d, which is no token", id)
		}
	}
	return t, nil
}

func (t *Tokenizer) add(tokens []addedToken) error {
	t.raw.byText, t.normal.byText = map[string]addedToken{}, map[string]addedToken{}
	for _, token := range tokens {
		switch {
		case token.SingleWord:
			return unsupported("single_word on the added token", token.Content)
		case token.Content == "":
		case token.Normalized:
			token.Content = t.normalize(token.Content)
			t.normal.byText[token.Content] = token
		default:
			t.raw.byText[token.Content] = token
		}
		t.tokens[token.ID] = t.spell(token.Content)
		if token.Special {
			t.tokens[token.ID] = ""
		}
	}
	return errors.Join(t.raw.compile(), t.normal.compile())
}

// Encode returns the tokens of a text, with those that the model expects around it.
func (t *Tokenizer) Encode(text string) ([]int32, error) {
	if !utf8.ValidString(text) {
		for number, line := range strings.Split(text, "\n") {
			if !utf8.ValidString(line) {
				return nil, fmt.Errorf("line %d is not UTF-8: save the file as UTF-8", number+1)
			}
		}
	}
	ids, failure := append([]int32(nil), t.before...), error(nil)
	emit := func(id int32) { ids = append(ids, id) }
	t.raw.divide(text, emit, func(piece string, first bool) {
		t.normal.divide(t.normalize(piece), emit, func(piece string, stillFirst bool) {
			t.split(piece, first && stillFirst, func(word string) {
				if failure == nil {
					ids, failure = t.bpe.encode(ids, word)
				}
			})
		})
	})
	return append(ids, t.after...), failure
}

// Decode spells tokens that continue a text, so it keeps a leading space.
// Special tokens are left out, and half a character becomes U+FFFD.
func (t *Tokenizer) Decode(ids []int) string {
	var text strings.Builder
	run := "" // of tokens such as <0xE4>, which are valid only all together
	endRun := func() {
		if !utf8.ValidString(run) {
			run = strings.Repeat(string(utf8.RuneError), len(run))
		}
		text.WriteString(run)
		run = ""
	}
	for _, id := range ids {
		if token := t.tokens[int32(id)]; t.isByte[int32(id)] {
			run += token
		} else if token != "" {
			endRun()
			text.WriteString(token)
		}
	}
	endRun()
	valid, _ := encoding.UTF8.NewDecoder().String(text.String()) // it replaces what is invalid
	return valid
}

// addedTokens finds tokens that are matched whole, wherever they stand.
type addedTokens struct {
	byText  map[string]addedToken
	pattern *regexp.Regexp
}

func (a *addedTokens) compile() (err error) {
	var choices []string
	for text := range a.byText {
		choices = append(choices, regexp.QuoteMeta(text))
	}
	if choices == nil {
		return nil
	}
	slices.Sort(choices) // so that common prefixes are matched once
	if a.pattern, err = regexp.Compile(strings.Join(choices, "|")); err == nil {
		a.pattern.Longest()
	}
	return err
}

// divide visits the added tokens of a text and the pieces between them, in order.
func (a *addedTokens) divide(text string, found func(id int32), between func(piece string, first bool)) {
	first := true
	for ; a.pattern != nil; first = false {
		at := a.pattern.FindStringIndex(text)
		if at == nil {
			break
		}
		token, piece := a.byText[text[at[0]:at[1]]], text[:at[0]]
		text = text[at[1]:]
		if token.Lstrip {
			piece = strings.TrimRightFunc(piece, unicode.IsSpace)
		}
		if token.Rstrip {
			text = strings.TrimLeftFunc(text, unicode.IsSpace)
		}
		if piece != "" {
			between(piece, first)
		}
		found(token.ID)
	}
	if text != "" {
		between(text, first)
	}
}
