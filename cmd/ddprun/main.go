// Command ddprun starts a host's ranks of any program, and ends them all when one fails.
//
//	ddprun --nproc 4 -- ./train --epochs 3
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lockstep/lockstep/internal/comm/launch"
)

const usageStatus = 2

const about = `Start this host's ranks of a program, and end them all when one fails.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR,
MASTER_PORT and DDP_RESTART_COUNT. A job of one host also gets a fresh DDP_TOKEN;
several hosts need the same DDP_TOKEN, unless they share a home folder.
Signals are passed on; a second Ctrl-C kills the ranks. The exit status is that
of the rank that caused the failure.`

const examples = `  ddprun --nproc 4 -- ./train --epochs 3
  ddprun --nproc 4 --nnodes 2 --node-rank 0 --master-addr host0 -- ./train`

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	config := launch.Config{ForwardSignals: true, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	config.Logger = zerolog.New(zerolog.ConsoleWriter{
		Out: os.Stderr, NoColor: true, FormatLevel: func(any) string { return "ddprun:" },
		PartsOrder: []string{zerolog.LevelFieldName, zerolog.MessageFieldName},
	}).Level(zerolog.WarnLevel)

	var jobErr error
	command := newCommand(&config, func() { jobErr = launch.Run(context.Background(), config) })
	command.SetArgs(args)
	if err := command.Execute(); err != nil {
		fmt.Fprintf(os.Stderr, "ddprun: %v\nUsage: %s\nRun 'ddprun --help' for the flags.\n", err, command.UseLine())
		return usageStatus
	}
	if jobErr != nil {
		fmt.Fprintf(os.Stderr, "ddprun: %v\n", jobErr)
	}
	return launch.ExitCode(jobErr)
}

// newCommand returns a command whose only errors are those of usage.
func newCommand(config *launch.Config, start func()) *cobra.Command {
	command := &cobra.Command{
		Use: "ddprun --nproc N [flags] -- COMMAND [ARGUMENT...]", Long: about, Example: examples,
		Args: cobra.ArbitraryArgs, SilenceErrors: true, SilenceUsage: true, DisableFlagsInUseLine: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(command *cobra.Command, args []string) error {
			config.Command = args
			if config.Nodes == 0 {
				return errors.New("--nnodes is 0; it must be at least 1")
			}
			if config.Nodes > 1 && !command.Flags().Changed("node-rank") {
				return errors.New("several hosts need --node-rank, a different one on each")
			}
			if err := config.Validate(); err != nil {
				return err
			}
			start()
			return nil
		},
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		command.Version = info.Main.Version
	}
	flags := command.Flags()
	flags.SetInterspersed(false) // flags after the program's name are the program's
	flags.SortFlags = false
	flags.IntVarP(&config.Nproc, "nproc", "n", 1, "ranks on each host")
	flags.IntVar(&config.Nodes, "nnodes", 1, "hosts in the job")
	flags.IntVar(&config.NodeRank, "node-rank", 0, "this host's number, from 0")
	flags.StringVar(&config.MasterAddr, "master-addr", "", "address of the host with --node-rank 0")
	flags.IntVar(&config.MasterPort, "master-port", 0,
		fmt.Sprintf("port on which rank 0 listens (default %d with several hosts; otherwise ddprun holds a free one)", launch.DefaultPort))
	flags.IntVar(&config.MaxRestarts, "max-restarts", 0, "how often to start a failed job again")
	flags.BoolVar(&config.LabelStdout, "label-stdout", term.IsTerminal(int(os.Stdout.Fd())),
		"label standard output by rank, as standard error always is; on by default on a terminal")
	return command
}
