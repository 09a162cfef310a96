// Command ddptrain trains sample models across processes, on its own digits or
// on your data, and plans and times data-parallel steps.
//
//	ddptrain
//	ddptrain train --data trees.csv --label species --nproc 4
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"
)

const (
	failureStatus     = 1
	usageStatus       = 2
	interruptedStatus = 130
)

// app is what all commands share.
type app struct {
	log                 zerolog.Logger
	logFormat, logLevel string
	// working is set once the command line has been accepted.
	working bool
}

// reported is a failure of which the user has been told: only the status is left.
type reported int

func (r reported) Error() string { return fmt.Sprint("exit status ", int(r)) }

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	a := new(app)
	root := a.rootCommand()
	root.SetArgs(args)
	command, err := root.ExecuteC()
	if status, ok := errors.AsType[reported](err); ok || err == nil {
		return int(status)
	}
	if !a.working {
		fmt.Fprintf(os.Stderr, "ddptrain: %v\nRun '%s --help' for usage.\n", err, command.CommandPath())
		return usageStatus
	}
	return int(a.report(err))
}

// report tells the user of a failure, whatever the log level.
func (a *app) report(err error) reported {
	if a.logFormat == "json" {
		log := a.log.Level(zerolog.ErrorLevel)
		log.Error().Msg(err.Error())
	} else {
		fmt.Fprintln(os.Stderr, "ddptrain:", err)
	}
	return failureStatus
}

// work turns a function into a command's action, whose errors are failures.
// Any error before it is one of usage.
func (a *app) work(do func() error) func(*cobra.Command, []string) error {
	return func(*cobra.Command, []string) error {
		a.working = true
		return do()
	}
}

func (a *app) rootCommand() *cobra.Command {
	root := a.trainCommand(2)
	root.Flags().VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	root.Use, root.Short = "ddptrain", "Data-parallel training with Lockstep"
	root.Long = `Train sample models across processes, and plan and time data-parallel steps.

With no command, ddptrain is "ddptrain train --nproc 2", and takes train's flags:
it trains an MLP on handwritten digits, shows the buckets, and reports accuracy.`
	root.Example = `  ddptrain
  ddptrain train --data trees.csv --label species --nproc 4 --checkpoint run
  ddptrain predict --checkpoint run --data new.csv
  ddptrain plan --model gpt --world 64 --link 10gbit`
	root.Args, root.Version = nil, version() // without Args, cobra suggests a command for a typo
	root.SilenceErrors, root.SilenceUsage = true, true
	root.PersistentPreRunE = func(*cobra.Command, []string) error { return a.openLog() }

	shared := flags{root, root.PersistentFlags()}
	shared.choice(&a.logFormat, "log-format", "format of the log on standard error", "text", "json")
	shared.choice(&a.logLevel, "log-level", "least level that is logged (default DDP_LOG_LEVEL, or info)", "", "debug", "info", "warn", "error")
	root.AddCommand(a.trainCommand(1), a.predictCommand(), a.planCommand(), a.benchCommand(), a.doctorCommand(), &cobra.Command{
		Use: "version", Short: "Print the version", Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) { fmt.Println("ddptrain version", version()) },
	})
	root.InitDefaultCompletionCmd()
	for _, command := range root.Commands() {
		if command.HasSubCommands() {
			requireSubcommand(command)
		}
	}
	return root
}

// requireSubcommand makes a usage error of what cobra answers with help and success.
func requireSubcommand(command *cobra.Command) {
	command.Args = cobra.NoArgs
	command.RunE = func(*cobra.Command, []string) error {
		return fmt.Errorf("%s needs a command, such as %q", command.Name(), command.Commands()[0].Name())
	}
}

func (a *app) openLog() error {
	name := cmp.Or(a.logLevel, os.Getenv("DDP_LOG_LEVEL"), "info")
	level, err := zerolog.ParseLevel(name)
	if err != nil {
		return fmt.Errorf("DDP_LOG_LEVEL is %q: use debug, info, warn or error", name)
	}
	if a.logFormat == "json" {
		a.log = zerolog.New(os.Stderr).Level(level).With().Timestamp().Logger()
		return nil
	}
	a.log = zerolog.New(zerolog.ConsoleWriter{
		Out: os.Stderr, NoColor: !isTerminal(os.Stderr), PartsExclude: []string{zerolog.TimestampFieldName},
	}).Level(level)
	return nil
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

func version() string {
	info, ok := debug.ReadBuildInfo()
	if !ok || info.Main.Version == "" {
		return "(unknown)"
	}
	return info.Main.Version
}
