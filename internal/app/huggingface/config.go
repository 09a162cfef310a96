package huggingface

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/app/models"
)

// config is what counts of a config.json.
type config struct {
	ModelType     string `json:"model_type"`
	Architectures []string
	Quantization  *struct {
		Method string `json:"quant_method"`
	} `json:"quantization_config"`
	AutoMap map[string]json.RawMessage `json:"auto_map"`

	Vocabulary    int     `json:"vocab_size"`
	Width         int     `json:"hidden_size"`
	Inner         int     `json:"intermediate_size"`
	Depth         int     `json:"num_hidden_layers"`
	Heads         int     `json:"num_attention_heads"`
	KeyHeads      int     `json:"num_key_value_heads"`
	HeadSize      int     `json:"head_dim"`
	MaxLength     int     `json:"max_position_embeddings"`
	Activation    string  `json:"hidden_act"`
	Epsilon       float64 `json:"rms_norm_eps"`
	Tied          bool    `json:"tie_word_embeddings"`
	AttentionBias bool    `json:"attention_bias"`
	MLPBias       bool    `json:"mlp_bias"`
	Dropout       float64 `json:"attention_dropout"`
	End           ids     `json:"eos_token_id"`

	// Version 5 of transformers gathered the others in rope_parameters.
	Theta      float64 `json:"rope_theta"`
	Share      float64 `json:"partial_rotary_factor"`
	Scaling    *rope   `json:"rope_scaling"`
	Parameters *rope   `json:"rope_parameters"`
}

type rope struct {
	Type           string  `json:"rope_type"`
	OldType        string  `json:"type"`
	Theta          float64 `json:"rope_theta"`
	Share          float64 `json:"partial_rotary_factor"`
	Factor         float64 `json:"factor"`
	Low            float64 `json:"low_freq_factor"`
	High           float64 `json:"high_freq_factor"`
	OriginalLength int     `json:"original_max_position_embeddings"`
}

// ids is one token or a list of them.
type ids []int

// UnmarshalJSON implements json.Unmarshaler.
func (list *ids) UnmarshalJSON(text []byte) error {
	if text[0] != '[' && string(text) != "null" {
		text = slices.Concat([]byte("["), text, []byte("]"))
	}
	return json.Unmarshal(text, (*[]int)(list))
}

// parseConfig gives what the file leaves out the defaults of LlamaConfig.
func parseConfig(text []byte) (*config, error) {
	// Another architecture's settings may have other types, so its name comes first.
	var head struct {
		ModelType string `json:"model_type"`
	}
	if err := json.Unmarshal(text, &head); err != nil {
		return nil, err
	}
	if head.ModelType != "llama" {
		return nil, fmt.Errorf(`%w: only "llama" is`, unsupported("the model_type", head.ModelType))
	}
	c := &config{
		Vocabulary: 32000, Width: 4096, Inner: 11008, Depth: 32, Heads: 32, MaxLength: 2048,
		Activation: "silu", Epsilon: 1e-6, End: ids{2}, Theta: 1e4, Share: 1,
	}
	switch err := json.Unmarshal(text, c); {
	case err != nil:
		return nil, err
	case len(c.Architectures) > 0 && !slices.Contains(c.Architectures, "LlamaForCausalLM"):
		return nil, fmt.Errorf("%w: only LlamaForCausalLM is", unsupported("the architecture", c.Architectures[0]))
	case c.Quantization != nil:
		return nil, fmt.Errorf("%w: use the model's floating-point weights", unsupported("the quantization_config", c.Quantization.Method))
	case c.AutoMap["AutoModelForCausalLM"] != nil:
		return nil, unsupported("the model's own code in", "auto_map")
	case c.Activation != "silu" && c.Activation != "swish":
		return nil, fmt.Errorf(`%w: only "silu" is`, unsupported("the hidden_act", c.Activation))
	}
	return c, c.checkSizes()
}

func (c *config) checkSizes() error {
	const most = 1 << 24
	c.KeyHeads, c.HeadSize = cmp.Or(c.KeyHeads, c.Heads), cmp.Or(c.HeadSize, c.Width/max(1, c.Heads))
	for _, size := range []struct {
		name  string
		value int
	}{
		{"vocab_size", c.Vocabulary}, {"hidden_size", c.Width}, {"intermediate_size", c.Inner}, {"num_hidden_layers", c.Depth},
		{"num_attention_heads", c.Heads}, {"num_key_value_heads", c.KeyHeads}, {"head_dim", c.HeadSize}, {"max_position_embeddings", c.MaxLength},
	} {
		if size.value < 1 || size.value > most {
			return fmt.Errorf("%s is %d, but must be from 1 to %d", size.name, size.value, most)
		}
	}
	switch {
	case c.Heads%c.KeyHeads != 0:
		return fmt.Errorf("num_attention_heads, %d, is no multiple of num_key_value_heads, %d", c.Heads, c.KeyHeads)
	case c.HeadSize%2 != 0:
		return fmt.Errorf("head_dim is %d, but rotary positions need an even one", c.HeadSize)
	case c.Epsilon < 0 || c.Dropout < 0 || c.Dropout >= 1:
		return fmt.Errorf("rms_norm_eps, %v, or attention_dropout, %v, is out of range", c.Epsilon, c.Dropout)
	}
	return nil
}

// frequencies returns the angle by which each pair of a head turns for a token.
func (c *config) frequencies() ([]float64, error) {
	r := cmp.Or(c.Scaling, c.Parameters, new(rope))
	kind, theta, share := cmp.Or(r.Type, r.OldType, "default"), cmp.Or(r.Theta, c.Theta), cmp.Or(r.Share, c.Share)
	switch {
	case !slices.Contains([]string{"default", "linear", "llama3"}, kind):
		return nil, fmt.Errorf("%w: rope_scaling or rope_parameters may be default, linear or llama3", unsupported("the rope_type", kind))
	case share != 1:
		return nil, unsupported("the partial_rotary_factor", fmt.Sprint(share))
	case theta <= 0, kind != "default" && r.Factor <= 0, kind == "llama3" && !(0 < r.Low && r.Low < r.High):
		return nil, fmt.Errorf("the rope_theta or a factor of its %s rope is missing or out of range", kind)
	}
	frequencies := models.Frequencies(theta, c.HeadSize)
	for i, frequency := range frequencies {
		switch kind {
		case "linear":
			frequencies[i] /= r.Factor
		case "llama3":
			// A pair that turned often in the original context keeps its speed,
			// one that turned seldom is slowed by the factor, and between is a ramp.
			turns := float64(cmp.Or(r.OriginalLength, c.MaxLength)) * frequency / (2 * math.Pi)
			kept := min(1, max(0, (turns-r.Low)/(r.High-r.Low)))
			frequencies[i] *= kept + (1-kept)/r.Factor
		}
	}
	return frequencies, nil
}

func (c *config) model() (models.Config, error) {
	frequencies, err := c.frequencies()
	return models.Config{
		Name: "llama", Width: c.Width, Depth: c.Depth, Heads: c.Heads, Classes: c.Vocabulary,
		Llama: &models.Llama{
			Inner: c.Inner, KeyHeads: c.KeyHeads, Frequencies: frequencies, Epsilon: c.Epsilon,
			Tied: c.Tied, AttentionBias: c.AttentionBias, MLPBias: c.MLPBias, Dropout: c.Dropout,
		},
	}, err
}
