package main

import (
	"errors"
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
		Use: "predict --checkpoint DIR --data FILE", Short: "Apply a trained model", Args: cobra.NoArgs,
		Long: `Apply a trained model, with the scaling and the label names of its training data.

It prints CSV, with a row for each sample: a label and its probability, or a value.
Columns are found by name. A language model continues the text in the file.`,
		Example: "  ddptrain predict --checkpoint run --data new.csv > labels.csv",
		RunE: a.work(func() error {
			prediction.Machine = device.options()
			return a.asRanks(new(jobFlags), func(group *allreduce.Group) error {
				if group.WorldSize() > 1 {
					return errors.New("predict is one process: run it without a launcher")
				}
				return trainer.Predict(prediction, group, a.log, os.Stdout)
			})
		}),
	}
	f := flagsOf(command)
	f.path(&prediction.Checkpoint, "checkpoint", "DIR", "folder that train saved in")
	f.path(&prediction.Data, "data", "FILE", "samples to predict for")
	device.define(f)
	// These fail only for a missing flag.
	_, _, _ = command.MarkFlagRequired("checkpoint"), command.MarkFlagRequired("data"), command.MarkFlagDirname("checkpoint")
	return command
}
