package serve

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
)

// Sequence is the cache of some tokens. It keeps the weights that it began with.
type Sequence struct {
	generator *Generator
	weights   *snapshot // nil if the generator was closed
	caches    []binding
	length    int
	logits    []byte // after the latest token
}

// NewSequence starts an empty sequence on the latest weights.
func (g *Generator) NewSequence() *Sequence {
	weights, _ := g.pool.weights() // Append reports a closed generator
	return g.newSequence(weights)
}

func (g *Generator) newSequence(weights *snapshot) *Sequence {
	s := &Sequence{generator: g, weights: weights, logits: make([]byte, g.decode.logits.Buffer.Bytes())}
	for _, port := range g.caches {
		s.caches = append(s.caches, binding{port.Buffer, make([]byte, port.Buffer.Bytes())})
	}
	return s
}

// Len returns the number of tokens so far.
func (s *Sequence) Len() int { return s.length }

// Append adds tokens, and returns the logits of the one to follow. If it fails,
// the sequence is as it was.
func (s *Sequence) Append(tokens []int) (logits []float64, err error) {
	if err := s.extend(tokens); err != nil {
		return nil, err
	}
	return s.generator.decode.floats(s.logits), nil
}

func (s *Sequence) extend(tokens []int) error {
	g := s.generator
	switch {
	case len(tokens) == 0:
		return errors.New("there must be at least one token")
	case s.length+len(tokens) > g.maxLength:
		return fmt.Errorf("%d tokens after %d pass the generator's length of %d", len(tokens), s.length, g.maxLength)
	}
	ids := make([]int64, len(tokens))
	for i, token := range tokens {
		ids[i] = int64(token)
	}
	if err := g.decode.tokens.checkIndices(prim.Bytes(ids)); err != nil {
		return err
	}
	err := g.run(s.weights, func(w *worker, seed uint64) error {
		err := w.hold(s)
		// Only the last token's logits are wanted. A chunk for one other would cost more than a step.
		for done := 0; done < len(tokens) && err == nil; {
			p, count, logits := g.prefill, min(len(tokens)-done-1, g.prefill.positions.Buffer.Len), []byte(nil)
			if count < 2 {
				p, count, logits = g.decode, 1, s.logits
			}
			err = p.run(w, tokens[done:done+count], s.length+done, logits, prim.Bits(seed, uint64(done)))
			done += count
		}
		return err
	})
	if err == nil {
		s.length += len(tokens)
	}
	return err
}

// likeliest returns the first token with the largest logit, or -1 if any is NaN.
func likeliest[T float32 | float64](memory []byte) (token int) {
	logits := prim.As[T](memory)
	best := logits[0]
	for i, logit := range logits {
		switch {
		case logit <= best:
		case logit > best:
			token, best = i, logit
		default:
			return -1
		}
	}
	return token
}

// Greedy returns up to n tokens that follow the prompt, each the likeliest. It
// ends early after a token of stop.
func (g *Generator) Greedy(prompt []int, n int, stop []int) ([]int, error) {
	// The last token is only returned, and takes no place in the cache.
	if n < 0 || n > g.maxLength-len(prompt)+1 {
		return nil, fmt.Errorf("%d tokens cannot follow a prompt of %d, with a generator's length of %d", n, len(prompt), g.maxLength)
	}
	s, made := g.NewSequence(), make([]int, 0, n)
	choose := likeliest[float64]
	if g.decode.logits.Buffer.DType == prim.Float32 {
		choose = likeliest[float32]
	}
	for next := prompt; len(made) < n; next = made[len(made)-1:] {
		if err := s.extend(next); err != nil {
			return nil, err
		}
		token := choose(s.logits)
		if token < 0 {
			return nil, fmt.Errorf("the logits after %d tokens hold a NaN", s.length)
		}
		made = append(made, token)
		if slices.Contains(stop, token) {
			break
		}
	}
	return made, nil
}
