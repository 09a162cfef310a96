package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

func (a *app) predictCommand() *cobra.Command {
	var (
		prediction trainer.Prediction
		device     deviceFlags
	)
	command := &cobra.Command{
		Use: "predict {--checkpoint DIR | --from DIR} --data FILE", Short: "Apply a trained model", Args: cobra.NoArgs,
		Long: `Apply a trained model, with the scaling and the label names of its training data.

It prints CSV, with a row for each sample: a label and its probability, or a value.
Columns are found by name. A language model continues the text in the file.

With --from, it prints the greedy continuation by a Hugging Face Llama.`,
		Example: `  ddptrain predict --checkpoint run --data new.csv > labels.csv
  ddptrain predict --from tuned --data prompt.txt --tokens 50`,
		PreRunE: func(*cobra.Command, []string) error {
			if (prediction.Checkpoint == "") == (prediction.From == "") {
				return errors.New(`give the model with one of the flags "checkpoint" and "from"`)
			}
			return nil
		},
		RunE: a.work(func() error {
			prediction.Machine = device.options()
			return a.asRanks(new(jobFlags), func(group *allreduce.Group) error {
				if group.WorldSize() > 1 {
					return errors.New("predict is one process: run it without a launcher")
				}
				if prediction.From != "" {
					return printContinuation(prediction)
				}
				return trainer.Predict(prediction, group, a.log, os.Stdout)
			})
		}),
	}
	f := flagsOf(command)
	f.path(&prediction.Checkpoint, "checkpoint", "DIR", "folder that train saved in")
	f.path(&prediction.From, "from", "DIR", "Hugging Face folder of a Llama")
	f.path(&prediction.Data, "data", "FILE", "samples to predict for")
	f.count(&prediction.Tokens, "tokens", 0, 1, manyUnits, "tokens to add to a text (default 64 with --from, else 200 bytes)")
	device.define(f)
	// These fail only for a missing flag.
	_, _, _ = command.MarkFlagDirname("from"), command.MarkFlagRequired("data"), command.MarkFlagDirname("checkpoint")
	return command
}

func printContinuation(prediction trainer.Prediction) error {
	text, err := trainer.Continue(prediction)
	if err != nil {
		return err
	}
	if isTerminal(os.Stdout) {
		text = trainer.Harmless(text)
	}
	_, err = fmt.Println(text)
	return err
}
