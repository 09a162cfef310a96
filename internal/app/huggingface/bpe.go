package huggingface

import (
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/nlpodyssey/gotokenizers/models/bpemodel"
)

// bpe is the "model" of a tokenizer.json. The library does the merging, but
// predates that file's settings, which are applied here.
type bpe struct {
	Vocab        map[string]int32
	Merges       []merge
	Unknown      *string `json:"unk_token"`
	FuseUnknown  bool    `json:"fuse_unk"`
	ByteFallback bool    `json:"byte_fallback"`
	IgnoreMerges bool    `json:"ignore_merges"`

	ranks *bpemodel.MergeMap
	// joints are the pairs of characters that some merge brings together.
	joints map[[2]rune]bool
	cache  map[string][]int32
}

// merge is written "a b" in older files, and ["a", "b"] in newer ones.
type merge [2]string

// UnmarshalJSON implements json.Unmarshaler.
func (m *merge) UnmarshalJSON(text []byte) error {
	if text[0] == '[' {
		return json.Unmarshal(text, (*[2]string)(m))
	}
	err := json.Unmarshal(text, &m[0])
	m[0], m[1], _ = strings.Cut(m[0], " ")
	return err
}

func parseBPE(text json.RawMessage) (*bpe, error) {
	var head struct {
		Type    string
		Dropout float64
		Prefix  string `json:"continuing_subword_prefix"`
		Suffix  string `json:"end_of_word_suffix"`
	}
	switch err := json.Unmarshal(text, &head); {
	case err != nil:
		return nil, fmt.Errorf("its model cannot be read: %w", err)
	case head.Type != "BPE":
		return nil, unsupported("the model", head.Type)
	case head.Dropout != 0:
		return nil, unsupported("dropout", fmt.Sprint(head.Dropout))
	case head.Prefix != "":
		return nil, unsupported("continuing_subword_prefix", head.Prefix)
	case head.Suffix != "":
		return nil, unsupported("end_of_word_suffix", head.Suffix)
	}
	b := &bpe{ranks: bpemodel.NewMergeMap(), joints: map[[2]rune]bool{}, cache: map[string][]int32{}}
	if err := json.Unmarshal(text, b); err != nil {
		return nil, err
	}
	for rank, m := range b.Merges {
		left, hasLeft := b.Vocab[m[0]]
		right, hasRight := b.Vocab[m[1]]
		both, hasBoth := b.Vocab[m[0]+m[1]]
		if !hasLeft || !hasRight || !hasBoth {
			return nil, fmt.Errorf("its merge of %q and %q is not in its vocabulary", m[0], m[1])
		}
		b.ranks.Set(int(left), int(right), bpemodel.MergeValue{Rank: rank, ID: int(both)})
		last, _ := utf8.DecodeLastRuneInString(m[0])
		first, _ := utf8.DecodeRuneInString(m[1])
		b.joints[[2]rune{last, first}] = true
	}
	b.Merges = nil
	return b, nil
}

// encode appends a word's tokens. Llama 2 takes a whole text for one word, which
// the library would merge in quadratic time, so it is cut wherever no merge can
// cross. That changes no token.
func (b *bpe) encode(ids []int32, word string) (_ []int32, err error) {
	if id, whole := b.Vocab[word]; whole && b.IgnoreMerges {
		return append(ids, id), nil
	}
	start, previous, previousKnown := 0, rune(0), false
	for at, char := range word {
		_, known := b.Vocab[word[at:at+utf8.RuneLen(char)]]
		if known && previousKnown && !b.joints[[2]rune{previous, char}] {
			if ids, err = b.merged(ids, word[start:at]); err != nil {
				return nil, err
			}
			start = at
		}
		previous, previousKnown = char, known
	}
	return b.merged(ids, word[start:])
}

func (b *bpe) merged(ids []int32, piece string) ([]int32, error) {
	const mostCached = 1 << 18
	if known, found := b.cache[piece]; found {
		return append(ids, known...), nil
	}
	word, err := b.symbols(piece)
	if err != nil {
		return nil, err
	}
	word.MergeAll(b.ranks, 0)
	tokens := make([]int32, word.Len())
	for i, symbol := range *word {
		tokens[i] = int32(symbol.ID)
	}
	if len(b.cache) < mostCached {
		b.cache[strings.Clone(piece)] = tokens
	}
	return append(ids, tokens...), nil
}

// symbols gives each character its own token, or else those of its bytes, or
// else the unknown one. With none of these it is dropped, as tokenizers drops it.
func (b *bpe) symbols(piece string) (*bpemodel.Word, error) {
	word, afterUnknown := bpemodel.NewWord(), false
	for _, char := range piece {
		ids := b.idsOf(string(char))
		unknown := ids == nil && b.Unknown != nil
		if unknown && (!afterUnknown || !b.FuseUnknown) {
			id, found := b.Vocab[*b.Unknown]
			if !found {
				return nil, fmt.Errorf("the tokenizer has no token for %q, nor its own unk_token %q", char, *b.Unknown)
			}
			ids = []int32{id}
		}
		for _, id := range ids {
			word.Add(int(id), 1)
		}
		afterUnknown = unknown
	}
	return word, nil
}

func (b *bpe) idsOf(char string) (ids []int32) {
	if id, known := b.Vocab[char]; known {
		return []int32{id}
	}
	for _, part := range []byte(char) {
		id, known := b.Vocab[fmt.Sprintf("<0x%02X>", part)]
		if !known || !b.ByteFallback {
			return nil
		}
		ids = append(ids, id)
	}
	return ids
}
