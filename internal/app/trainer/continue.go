package trainer

import (
	"cmp"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/huggingface"
	"github.com/lockstep/lockstep/internal/app/models"
)

// Continue returns the greedy continuation of the prompt in p.Data by the model in p.From.
func Continue(p Prediction) (string, error) {
	folder, err := huggingface.Open(p.From)
	if err != nil {
		return "", err
	}
	text, tokens, err := readTokens(folder, p.Data)
	if err != nil {
		return "", err
	}
	const usualTokens = 64
	p.Tokens = cmp.Or(p.Tokens, max(1, min(usualTokens, folder.MaxLength-len(tokens))))
	length := len(tokens) + p.Tokens
	switch {
	case len(text) == 0 || len(tokens) == 0:
		return "", fmt.Errorf("%s is empty, so there is no text to continue", p.Data)
	case length > folder.MaxLength:
		return "", fmt.Errorf("the prompt's %d tokens and %d new ones are more than the model's max_position_embeddings, %d: shorten the prompt, or lower --tokens", len(tokens), p.Tokens, folder.MaxLength)
	}
	config := folder.Model
	config.Batch, config.Sample, config.Pretrained = 1, []int{1}, true
	m, err := models.New(config)
	if err != nil {
		return "", err
	}
	generator, err := ddp.NewGenerator(func(length int) (tokens, logits *gorgonia.Node, err error) {
		sized, err := m.Resized(1, []int{length})
		if err != nil {
			return nil, nil, err
		}
		return sized.Tokens, sized.Logits, nil
	}, length, checkpoint.Weights(p.From), p.Machine...)
	if err != nil {
		return "", err
	}
	defer generator.Close()
	prompt := make([]int, len(tokens))
	for i, token := range tokens {
		prompt[i] = int(token)
	}
	written, err := generator.Greedy(prompt, p.Tokens, folder.End...)
	return folder.Tokenizer.Decode(written), err
}
