// Package huggingface reads and writes the folder of a Llama-architecture model,
// as the transformers package keeps it. It refuses by name what it cannot run.
package huggingface

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/app/models"
)

const (
	configName     = "config.json"
	tokenizerName  = "tokenizer.json"
	generationName = "generation_config.json"
)

// An export takes over these files as they are.
var (
	tokenizerFile = regexp.MustCompile(`^((tokenizer|tokenizer_config|generation_config|special_tokens_map|added_tokens|vocab)\.json|tokenizer\.model|merges\.txt|chat_template\.(jinja|json))$`)
	licenceFile   = regexp.MustCompile(`^(LICEN[CS]E|NOTICE|USE_POLICY)`)
)

// Folder is a model's folder, with all but its weights read.
type Folder struct {
	Path      string
	Model     models.Config
	Tokenizer *Tokenizer
	// MaxLength is the longest text, in tokens, that the model was made for.
	MaxLength int
	// End are the tokens with which the model ends a text.
	End []int

	config     []byte
	companions map[string][]byte
	weights    []string
}

// ReadModel reads only a folder's config.json.
func ReadModel(path string) (models.Config, error) {
	f := &Folder{Path: path}
	err := f.readConfig()
	return f.Model, err
}

// Open reads a folder.
func Open(path string) (*Folder, error) {
	f := &Folder{Path: path, companions: map[string][]byte{}}
	if err := f.readConfig(); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, "model") && strings.HasSuffix(name, ".safetensors") {
			f.weights = append(f.weights, name)
		}
		if (tokenizerFile.MatchString(name) || licenceFile.MatchString(name)) && !entry.IsDir() {
			if f.companions[name], err = os.ReadFile(filepath.Join(path, name)); err != nil {
				return nil, err
			}
		}
	}
	if f.weights == nil {
		return nil, fmt.Errorf("%s has no model.safetensors, whole or in shards: pytorch_model.bin and GGUF are not read, so save the model again with save_pretrained", path)
	}
	if text := f.companions[generationName]; text != nil {
		settings := struct {
			End ids `json:"eos_token_id"`
		}{f.End}
		if err := json.Unmarshal(withoutBOM(text), &settings); err != nil {
			return nil, f.inFile(generationName, err)
		}
		f.End = settings.End
	}
	return f, f.readTokenizer()
}

func (f *Folder) readConfig() error {
	text, err := os.ReadFile(filepath.Join(f.Path, configName))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is not a folder with a config.json: give one that save_pretrained wrote, or that you have downloaded", f.Path)
	} else if err != nil {
		return err
	}
	f.config = withoutBOM(text)
	c, err := parseConfig(f.config)
	if err != nil {
		return f.inFile(configName, err)
	}
	f.MaxLength, f.End = c.MaxLength, c.End
	f.Model, err = c.model()
	return f.inFile(configName, err)
}

func (f *Folder) readTokenizer() (err error) {
	text := f.companions[tokenizerName]
	if text == nil {
		return fmt.Errorf("%s has no tokenizer.json: AutoTokenizer's save_pretrained writes one", f.Path)
	}
	f.Tokenizer, err = ParseTokenizer(withoutBOM(text))
	return f.inFile(tokenizerName, err)
}

// Encode returns the tokens of a text. A tokenizer may have more than its model,
// as when a padding token was added later, so each is checked.
func (f *Folder) Encode(text []byte) ([]int32, error) {
	tokens, err := f.Tokenizer.Encode(string(text))
	if err == nil && len(tokens) > 0 && int(slices.Max(tokens)) >= f.Model.Classes {
		err = fmt.Errorf("it has the token %d, but the vocab_size in %s is %d", slices.Max(tokens), f.Path, f.Model.Classes)
	}
	return tokens, err
}

// Digest changes with the weights, and with any setting that the model follows.
func (f *Folder) Digest() (string, error) {
	digest := sha256.New()
	// The frequencies' last digits may differ between processors.
	fmt.Fprintf(digest, "%d %.9v", f.Model.Heads, *f.Model.Llama)
	for _, name := range f.weights {
		file, err := os.Open(filepath.Join(f.Path, name))
		if err != nil {
			return "", err
		}
		_, err = io.Copy(digest, file)
		if err := errors.Join(err, file.Close()); err != nil {
			return "", err
		}
	}
	return hex.EncodeToString(digest.Sum(nil)), nil
}

func withoutBOM(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\ufeff")) }

func (f *Folder) inFile(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", filepath.Join(f.Path, name), err)
}
