// Package examples holds programs that use Lockstep as any other module would.
//
//	go run ./before    # a plain Gorgonia training loop
//	go run ./after     # the same, with ddp.NewMachine
//	go run ./resume    # with an optimizer, a sampler and checkpoints
//	go run ./nn        # an encoder made of ddp/nn's layers
//	go run ./serve     # a predictor and a generator, on saved weights
//	go run ./finetune  # LoRA on frozen weights, merged into the saved file
//
// To run one on several ranks, put "ddprun --nproc 2 --" before it.
package examples
