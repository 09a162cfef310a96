package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/app/report"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

type trainFlags struct {
	trainer.Settings
	model   modelFlags
	machine machineFlags
	job     jobFlags
	report  string
	json    bool
}

func (a *app) trainCommand(nproc int) *cobra.Command {
	t := new(trainFlags)
	command := &cobra.Command{
		Use: "train", Short: "Train a model", Args: cobra.NoArgs,
		Long: `Train a model, and report how it does on held-out data.

The data is a CSV or TSV file, a NumPy file, a folder of IDX or NumPy files or,
for a language model, a text file. With --checkpoint the run saves after each epoch
and on Ctrl-C, and the same command resumes it.`,
		Example: `  ddptrain train --data trees.csv --label species --nproc 4 --report run.html
  ddptrain train --model cnn --data fashion-mnist --epochs 5 --nproc 2 --checkpoint run
  ddptrain train --model gpt --data book.txt --nproc 2 --shard optimizer
  ddptrain train --from SmolLM2-135M --data book.txt --lora 8 --export tuned --nproc 2
  mpirun -np 8 ddptrain train --data table.npz --json`,
		PreRunE: func(command *cobra.Command, _ []string) error { return t.resolve(command.Flags().Changed) },
		RunE: a.work(func() error {
			return a.asRanks(&t.job, func(group *allreduce.Group) error { return a.train(t, group) })
		}),
	}
	f := flagsOf(command)
	f.path(&t.Data, "data", "PATH", "file or folder to train on (default: the embedded digits)")
	f.StringVar(&t.Columns.Label, "label", "", "name or number of a table's label `COLUMN` (default: the one called label, else the last)")
	f.StringSliceVar(&t.Columns.Ignore, "ignore", nil, "comma-separated names or numbers of `COLUMNS` that are not features")
	f.StringSliceVar(&t.Columns.Keep, "keep", nil, "`COLUMNS` that are features, though they look like identifiers")
	f.choice((*string)(&t.Columns.Task), "task", "what the label is (default: chosen from its values)", "", string(data.Classification), string(data.Regression))
	t.model.define(f, true)
	f.count(&t.LoRA, "lora", 0, 1, 4096, "with --from, train adapters of this rank, and leave the weights frozen")
	f.path(&t.Export, "export", "DIR", "with --from, folder to write the fine-tuned model in")
	f.choice(&t.ExportType, "export-type", "type of the exported weights", "float32", "bfloat16", "float16")
	t.job.define(f, nproc)
	f.count(&t.Epochs, "epochs", 0, 1, 50_000, "passes over the data (default 10; more for a small table; 3 with --from)")
	f.Uint64Var(&t.Seed, "seed", 1, "seed `N` of the first weights and the order of samples")
	f.choice(&t.Optimizer, "optimizer", "optimizer", "adam", "adamw", "sgd")
	f.amount(&t.LearningRate, "lr", "highest learning rate of the schedule (default 0.001; 0.003 for a small table; 0.05 for sgd; with --from 5e-5, or 3e-4 for LoRA)")
	f.amount(&t.WeightDecay, "weight-decay", "weight decay (default 0; 0.01 for adamw or a small table)")
	f.count(&t.Accumulate, "accumulate", 1, 1, manyUnits, "batches whose gradients make one step")
	f.amount(&t.Clip, "clip", "largest norm of the gradient (default: no clipping)")
	f.BoolVar(&t.SyncBatchNorm, "sync-batch-norm", false, "take BatchNorm's statistics over all ranks")
	f.path(&t.Checkpoint, "checkpoint", "DIR", "folder to save in, and to resume from")
	f.count(&t.SaveEvery, "checkpoint-every", 0, 1, manySteps, "also save after every N steps")
	f.count(&t.StopAt, "steps", 0, 1, manySteps, "stop and save at step N, leaving the schedule as it is")
	t.machine.define(f)
	f.path(&t.report, "report", "FILE", "write an HTML page of curves, buckets and the timeline")
	f.path(&t.Trace, "trace", "FILE", "write a Chrome trace of all ranks, for Perfetto")
	f.BoolVar(&t.json, "json", false, "print JSON lines, the result last")
	_ = command.MarkFlagDirname("checkpoint") // fails only for a missing flag
	return command
}

// resolve checks the flags against each other, and completes the settings.
func (t *trainFlags) resolve(given func(flag string) bool) error {
	if err := t.model.check(); err != nil {
		return err
	}
	// The data decides a sample's shape, so that here none may be too small.
	sized := t.model.Config
	if sized.Input() == models.Images {
		sized.Sample = []int{1, manyUnits, manyUnits}
	}
	_, modelErr := sized.Resolve()
	switch text := t.model.Input() == models.Tokens; {
	case t.model.from == "" && (t.LoRA > 0 || t.Export != ""):
		return errors.New("--lora and --export need a model to start from: give --from")
	case given("export-type") && t.Export == "":
		return errors.New("--export-type needs --export")
	case t.Checkpoint != "" && slices.ContainsFunc([]string{t.model.from, t.Export}, func(path string) bool { return samePath(path, t.Checkpoint) }):
		return errors.New("--checkpoint needs a folder of its own, apart from those of --from and --export")
	case text && t.Data == "":
		return fmt.Errorf("%s trains on a text file: give one with --data", t.model.Name)
	case text && slices.ContainsFunc([]string{"label", "ignore", "keep", "task"}, given):
		return fmt.Errorf("%s trains on plain text, which has no columns for --label, --ignore, --keep or --task", t.model.Name)
	case t.SaveEvery > 0 && t.Checkpoint == "":
		return errors.New("--checkpoint-every needs --checkpoint")
	case given("lr") && t.LearningRate == 0:
		return errors.New("--lr must be above 0")
	}
	t.Model, t.Width, t.Depth, t.Batch = t.model.Name, t.model.Width, t.model.Depth, t.model.Batch
	t.Length, t.Recompute, t.From = t.model.length, t.model.Recompute, t.model.from
	t.Compression, t.Machine = t.machine.compression, t.machine.options()
	t.DecayGiven = given("weight-decay")
	return cmp.Or(modelErr, t.machine.check())
}

func samePath(one, other string) bool {
	first, _ := filepath.Abs(one) // without a working directory, no run starts
	second, _ := filepath.Abs(other)
	return one != "" && first == second
}

func (a *app) train(t *trainFlags, group *allreduce.Group) error {
	if err := trainer.Agree(group, t.checkPaths(group)); err != nil {
		return err
	}
	run, err := trainer.Prepare(t.Settings, group, a.log)
	if err != nil {
		return err
	}
	if t.From != "" && t.Export == "" && t.Checkpoint == "" && group.Rank() == 0 {
		a.log.Warn().Msg("with neither --export nor --checkpoint, the fine-tuned model is not kept")
	}
	ctx, stop := untilInterrupted()
	defer stop()
	view := t.newView(group)
	result, err := run.Train(ctx, view)
	view.clear()
	if err == nil {
		// An export or a report that cannot be written must not lose the result.
		err = cmp.Or(view.finished(result), run.Export(result))
	}
	if err = cmp.Or(err, run.Close()); err != nil || t.report == "" || group.Rank() > 0 {
		return t.explain(err)
	}
	page, err := report.Page(result, t.dataName())
	if err != nil {
		return err
	}
	return writeFile(t.report, page)
}

func (t *trainFlags) dataName() string { return cmp.Or(t.Data, "the embedded digits") }

// checkPaths refuses, before any work, what would fail or do harm after it.
func (t *trainFlags) checkPaths(group *allreduce.Group) error {
	input, err := os.Stat(t.Data)
	if err == nil && group.WorldSize() > 1 && !input.IsDir() && !input.Mode().IsRegular() {
		return fmt.Errorf("%s is a pipe or a device, but every rank must read the data: save it in a file", t.Data)
	}
	if group.Rank() > 0 {
		return nil
	}
	for _, path := range []string{t.report, t.Trace} {
		if output, err := os.Stat(path); err == nil && input != nil && os.SameFile(input, output) {
			return fmt.Errorf("%s is the data, and would be overwritten: name another file", path)
		}
	}
	if t.Checkpoint != "" {
		// The report or the trace may be meant to go in it.
		if err := os.MkdirAll(t.Checkpoint, 0o777); err != nil {
			return fmt.Errorf("no checkpoint can be saved in %s: %w", t.Checkpoint, err)
		}
	}
	if t.Export != "" {
		if err := os.MkdirAll(t.Export, 0o777); err != nil {
			return fmt.Errorf("nothing can be exported to %s: %w", t.Export, err)
		}
	}
	return checkWritable(t.ExportPath(), t.CheckpointPath(), t.report, t.Trace)
}

func (t *trainFlags) explain(err error) error {
	if _, interrupted := errors.AsType[*trainer.InterruptedError](err); !interrupted {
		return err
	}
	if t.Checkpoint == "" {
		return fmt.Errorf("%w; nothing was saved, since there is no --checkpoint", err)
	}
	return fmt.Errorf("%w and saved in %s; the same command resumes it", err, t.Checkpoint)
}
