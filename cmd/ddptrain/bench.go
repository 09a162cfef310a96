package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/benchmark"
)

func (a *app) benchCommand() *cobra.Command {
	command := &cobra.Command{Use: "bench", Short: "Time a training step or an all-reduce"}
	command.AddCommand(a.benchStepCommand(), a.benchAllReduceCommand())
	return command
}

func (a *app) benchStepCommand() *cobra.Command {
	var (
		settings benchmark.StepSettings
		model    modelFlags
		machine  machineFlags
		job      jobFlags
		profile  string
	)
	command := &cobra.Command{
		Use: "step", Short: "Time training steps on random data", Args: cobra.NoArgs,
		Long: `Time whole training steps with Adam on random data, and print one line of JSON.

Modes: ddp is the library's plan; serial makes one all-reduce after the backward
pass; nosync does not communicate; stock is Gorgonia's TapeMachine, alone.`,
		Example: "  ddptrain bench step --model gpt --nproc 2 --threads 1",
		PreRunE: func(*cobra.Command, []string) error {
			divided := settings.Partners > 1 || ddp.Sharding(machine.shard) != ddp.ShardNone
			switch {
			case settings.Mode == benchmark.Stock && ddp.Device(machine.device) != ddp.CPU:
				return errors.New("--mode stock runs on the CPU only")
			case divided && (settings.Mode == benchmark.Stock || settings.Mode == benchmark.NoSync):
				return errors.New("--shard and --tensor-parallel need --mode ddp or serial")
			case settings.Lengths != nil && (settings.Mode == benchmark.Stock || model.from == "" && model.Name != "llama" && model.Name != "lstm"):
				return errors.New("--other-lengths needs a model whose weights fit any length, llama or lstm, and a --mode other than stock")
			case slices.ContainsFunc(settings.Lengths, func(length int) bool { return length < 2 || length > manyUnits }):
				return fmt.Errorf("--other-lengths must be from 2 to %d", manyUnits)
			}
			return cmp.Or(model.checkForNoise(), machine.check())
		},
		RunE: a.work(func() (err error) {
			if settings.Model, err = model.config(); err != nil {
				return err
			}
			return a.asRanks(&job, func(group *allreduce.Group) error {
				if settings.Mode == benchmark.NoSync && ddp.Device(machine.device) == ddp.CUDA && group.LocalWorldSize() > 1 {
					return errors.New("in --mode nosync all ranks of a host would take its first GPU: time one rank")
				}
				settings.Machine = append(machine.steadyOptions(), ddp.WithLogger(a.log))
				if profile != "" && group.Rank() == 0 {
					settings.Profile = func() (func(), error) { return startProfile(profile) }
				}
				result, err := benchmark.Step(settings, group)
				if err != nil || group.Rank() > 0 {
					return err
				}
				return printJSON(result)
			})
		}),
	}
	f := flagsOf(command)
	model.define(f, false)
	f.IntSliceVar(&settings.Lengths, "other-lengths", nil, "comma-separated `LENGTHS` of text that the steps take in turn with --length, in one machine")
	f.choice(&settings.Mode, "mode", "how to take a step", benchmark.DDP, benchmark.Serial, benchmark.NoSync, benchmark.Stock)
	f.count(&settings.Steps, "steps", 30, 1, manyUnits, "steps to time")
	f.count(&settings.Warmup, "warmup", 5, 0, manyUnits, "steps to take first")
	job.define(f, 1)
	machine.define(f)
	f.count(&settings.Partners, "tensor-parallel", 1, 1, 1024, "ranks that share a batch and divide pairs of layers; --mode serial does not pipeline them")
	f.path(&profile, "cpuprofile", "FILE", "write rank 0's CPU profile of the timed steps")
	return command
}

func startProfile(path string) (stop func(), err error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	return func() {
		pprof.StopCPUProfile()
		file.Close()
	}, pprof.StartCPUProfile(file)
}

func (a *app) benchAllReduceCommand() *cobra.Command {
	var job jobFlags
	command := &cobra.Command{
		Use: "allreduce", Short: "Time all-reduces from 4 KiB to 100 MiB", Args: cobra.NoArgs,
		Long:    "Time float32 sums of ordinary slices, check them, and print a line of JSON for each size.",
		Example: "  ddptrain bench allreduce --nproc 2 --backend tcp",
		RunE: a.work(func() error {
			return a.asRanks(&job, func(group *allreduce.Group) error {
				return benchmark.AllReduce(group, func(result benchmark.AllReduceResult) error {
					if group.Rank() > 0 {
						return nil
					}
					return printJSON(result)
				})
			})
		}),
	}
	job.define(flagsOf(command), 2)
	return command
}
