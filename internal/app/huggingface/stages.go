package huggingface

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dlclark/regexp2"
	"golang.org/x/text/unicode/norm"
)

// stage is a normalizer, pre-tokenizer, post-processor or decoder of a
// tokenizer.json. Its Type says which of the other fields count.
type stage struct {
	Type                                             string
	Normalizers, Pretokenizers, Processors, Decoders []*stage

	Pattern                                 struct{ String, Regex string }
	Content, Prepend, Replacement, Behavior string
	Invert                                  bool
	Split                                   *bool
	PrependScheme                           string `json:"prepend_scheme"`
	AddPrefixSpace                          *bool  `json:"add_prefix_space"`
	UseRegex                                *bool  `json:"use_regex"`
	IndividualDigits                        bool   `json:"individual_digits"`

	Single        []struct{ SpecialToken *struct{ ID string } }
	SpecialTokens map[string]struct{ IDs []int32 } `json:"special_tokens"`
	Stop          int
}

// parts flattens sequences.
func (s *stage) parts() (parts []*stage) {
	switch {
	case s == nil:
		return nil
	case s.Type != "Sequence":
		return []*stage{s}
	}
	for _, part := range slices.Concat(s.Normalizers, s.Pretokenizers, s.Processors, s.Decoders) {
		parts = append(parts, part.parts()...)
	}
	return parts
}

func unlessFalse(setting *bool) bool { return setting == nil || *setting }

func chain(steps []func(string) string) func(string) string {
	return func(text string) string {
		for _, step := range steps {
			text = step(text)
		}
		return text
	}
}

func (s *stage) normalizer() (func(string) string, error) {
	forms := map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}
	var steps []func(string) string
	for _, part := range s.parts() {
		switch form, isForm := forms[part.Type]; {
		case isForm:
			steps = append(steps, form.String)
		case part.Type == "Prepend":
			steps = append(steps, func(text string) string { return part.Prepend + text })
		case part.Type == "Replace" && part.Pattern.String != "":
			steps = append(steps, strings.NewReplacer(part.Pattern.String, part.Content).Replace)
		default:
			return nil, unsupported("the normalizer", strings.TrimSpace(part.Type+" "+part.Pattern.Regex))
		}
	}
	return chain(steps), nil
}

// splitter visits the words of a piece of text; first says that the piece starts the text.
type splitter func(piece string, first bool, visit func(word string))

func whole(piece string, _ bool, visit func(string)) { visit(piece) }

func (outer splitter) then(inner splitter) splitter {
	return func(piece string, first bool, visit func(string)) {
		outer(piece, first, func(word string) {
			inner(word, first, visit)
			first = false
		})
	}
}

func (s *stage) splitter() (splitter, error) {
	all := splitter(whole)
	for _, part := range s.parts() {
		next, err := part.ownSplitter()
		if err != nil {
			return nil, err
		}
		all = all.then(next)
	}
	return all, nil
}

func (s *stage) ownSplitter() (splitter, error) {
	switch {
	case s.Type == "ByteLevel":
		return s.byteLevel()
	case s.Type == "Metaspace":
		return s.metaspace()
	case s.Type == "Digits" && s.IndividualDigits:
		return isolate(`\p{N}`, true)
	case s.Type == "Digits":
		return isolate(`\p{N}+`, true)
	case s.Type == "Split" && (s.Behavior == "Isolated" || s.Behavior == "Removed" && s.Invert):
		return isolate(cmp.Or(s.Pattern.Regex, regexp2.Escape(s.Pattern.String)), s.Behavior == "Isolated")
	}
	return nil, unsupported("the pre_tokenizer", strings.TrimSpace(s.Type+" "+s.Behavior))
}

// isolate makes a word of each match and, if keepRest, of what lies between.
// The patterns look ahead, which package regexp cannot.
func isolate(pattern string, keepRest bool) (splitter, error) {
	compiled, err := regexp2.Compile(pattern, regexp2.None)
	if err != nil {
		return nil, unsupported("the pre_tokenizer's pattern", pattern)
	}
	return func(piece string, _ bool, visit func(string)) {
		chars, done := []rune(piece), 0
		rest := func(end int) {
			if keepRest && end > done {
				visit(string(chars[done:end]))
			}
		}
		// Matching fails only by a timeout, and there is none.
		for match, _ := compiled.FindRunesMatch(chars); match != nil; match, _ = compiled.FindNextMatch(match) {
			rest(match.Index)
			if match.Length > 0 {
				visit(match.String())
			}
			done = match.Index + match.Length
		}
		rest(len(chars))
	}, nil
}

// byteChars is GPT-2's alphabet: a printable byte is its own character, and the
// others take those from U+0100 on, so that a space is Ġ.
var byteChars, charBytes = func() (chars [256]rune, bytes map[rune]byte) {
	bytes, spare := map[rune]byte{}, rune(256)
	for b := range rune(256) {
		chars[b] = b
		if b <= ' ' || b >= 0x7f && b <= 0xa0 || b == 0xad {
			chars[b], spare = spare, spare+1
		}
		bytes[chars[b]] = byte(b)
	}
	return chars, bytes
}()

func (s *stage) byteLevel() (_ splitter, err error) {
	split := splitter(whole)
	if unlessFalse(s.UseRegex) {
		split, err = isolate(`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`, true)
	}
	return func(piece string, first bool, visit func(string)) {
		if unlessFalse(s.AddPrefixSpace) && !strings.HasPrefix(piece, " ") {
			piece = " " + piece
		}
		split(piece, first, func(word string) {
			chars := make([]rune, len(word))
			for i := range len(word) {
				chars[i] = byteChars[word[i]]
			}
			visit(string(chars))
		})
	}, err
}

func (s *stage) metaspace() (_ splitter, err error) {
	split := splitter(whole)
	mark := regexp2.Escape(s.Replacement)
	if unlessFalse(s.Split) {
		split, err = isolate(mark+"[^"+mark+"]*", true)
	}
	scheme := cmp.Or(s.PrependScheme, "always")
	return func(piece string, first bool, visit func(string)) {
		piece = strings.ReplaceAll(piece, " ", s.Replacement)
		wanted := scheme == "always" || scheme == "first" && first
		if wanted && unlessFalse(s.AddPrefixSpace) && !strings.HasPrefix(piece, s.Replacement) {
			piece = s.Replacement + piece
		}
		split(piece, first, visit)
	}, err
}

// template returns the tokens that a post-processor puts around a text.
func (s *stage) template() (before, after []int32, err error) {
	for _, part := range s.parts() {
		if part.Type != "TemplateProcessing" && part.Type != "ByteLevel" {
			return nil, nil, unsupported("the post_processor", part.Type)
		}
		var sides [2][]int32
		side := 0
		for _, item := range part.Single {
			if item.SpecialToken == nil {
				side = 1 // the text itself
			} else {
				sides[side] = append(sides[side], part.SpecialTokens[item.SpecialToken.ID].IDs...)
			}
		}
		before, after = append(sides[0], before...), append(after, sides[1]...)
	}
	return before, after, nil
}

// speller returns what gives the bytes of one token.
func (s *stage) speller() (func(string) string, error) {
	var steps []func(string) string
	for _, part := range s.parts() {
		switch {
		case part.Type == "ByteLevel":
			steps = append(steps, spellByteLevel)
		case part.Type == "ByteFallback":
			steps = append(steps, spellByte)
		case part.Type == "Metaspace":
			steps = append(steps, strings.NewReplacer(part.Replacement, " ").Replace)
		case part.Type == "Replace" && part.Pattern.String != "":
			steps = append(steps, strings.NewReplacer(part.Pattern.String, part.Content).Replace)
		case part.Type == "Fuse", part.Type == "Strip" && part.Stop == 0: // it strips the start of a text only
		default:
			return nil, unsupported("the decoder", part.Type)
		}
	}
	if s == nil {
		return func(token string) string { return " " + token }, nil
	}
	return chain(steps), nil
}

func spellByteLevel(token string) string {
	var bytes []byte
	for _, char := range token {
		b, known := charBytes[char]
		if !known {
			return token // an added one
		}
		bytes = append(bytes, b)
	}
	return string(bytes)
}

var byteToken = regexp.MustCompile(`^<0x([0-9A-F]{2})>$`)

func spellByte(token string) string {
	match := byteToken.FindStringSubmatch(token)
	if match == nil {
		return token
	}
	value, _ := strconv.ParseUint(match[1], 16, 8) // the pattern has checked it
	return string([]byte{byte(value)})
}

func unsupported(what, name string) error { return fmt.Errorf("%s %q is not supported", what, name) }
