package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/app/trainer"
	"github.com/lockstep/lockstep/internal/comm/launch"
)

// jobFlags say how ranks start and meet.
type jobFlags struct {
	// nproc is 0 unless given, and then usual applies.
	nproc, usual int
	backend      string
}

func (j *jobFlags) define(f flags, usual int) {
	j.usual = usual
	f.count(&j.nproc, "nproc", 0, 1, 1024, fmt.Sprintf("ranks to start on this host (default %d); under a launcher, ddptrain is one rank", usual))
	f.choice(&j.backend, "backend", "what carries the data (default DDP_BACKEND, or auto)",
		"", string(allreduce.Auto), string(allreduce.SharedMemory), string(allreduce.TCP), string(allreduce.MPI), string(allreduce.NCCL))
}

// asRanks runs body in every rank of a job: either this process is one, or it
// starts them, each with its own command line.
func (a *app) asRanks(j *jobFlags, body func(*allreduce.Group) error) error {
	nproc := cmp.Or(j.nproc, j.usual)
	if nproc > 1 && !launch.Launched() {
		return a.launch(nproc)
	}
	opts := []allreduce.Option{allreduce.WithLogger(a.log)}
	if j.backend != "" {
		opts = append(opts, allreduce.WithBackend(allreduce.Backend(j.backend)))
	}
	group, err := allreduce.Join(context.Background(), opts...)
	if err != nil {
		return err
	}
	defer group.Close()
	if j.nproc > 0 && j.nproc != group.WorldSize() {
		return fmt.Errorf("--nproc is %d, but a launcher has started %d ranks: leave --nproc out", j.nproc, group.WorldSize())
	}
	if a.logFormat == "json" {
		a.log = a.log.With().Int("rank", group.Rank()).Logger()
	}
	return a.settle(group, body(group), nproc > 1)
}

// settle reports a rank's failure before its group closes, since a launcher
// may then end it. Our own ranks tell a shared failure once; under another
// launcher each does, because that may show the words of any one of them.
func (a *app) settle(group *allreduce.Group, err error, ownRanks bool) error {
	_, shared := errors.AsType[*trainer.SharedError](err)
	_, interrupted := errors.AsType[*trainer.InterruptedError](err)
	switch {
	case err == nil:
		return nil
	case !shared && !interrupted:
		return a.report(err)
	case group.LocalRank() == 0 || shared && !ownRanks:
		_ = a.report(err) // the status follows
	}
	_ = group.Barrier(context.Background()) // the job has failed either way
	if interrupted {
		return reported(interruptedStatus)
	}
	return reported(failureStatus)
}

func (a *app) launch(nproc int) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	config := launch.Config{
		Command: append([]string{self}, os.Args[1:]...), Nproc: nproc, ForwardSignals: true, Logger: a.log,
		Stdout: os.Stdout, Stderr: os.Stderr, PlainRankZero: true,
	}
	if a.logFormat == "json" {
		config.Stderr = unlabelled{os.Stderr, regexp.MustCompile(`^\[rank \d+\] `)}
	}
	err = launch.Run(context.Background(), config)
	if failure, ok := errors.AsType[*launch.Failure](err); ok && (failure.Code == failureStatus || failure.Code == interruptedStatus) {
		return reported(failure.Code)
	}
	return err
}

// unlabelled keeps the ranks' lines valid JSON, in which they name themselves.
type unlabelled struct {
	io.Writer
	label *regexp.Regexp
}

func (u unlabelled) Write(line []byte) (int, error) {
	_, err := u.Writer.Write(u.label.ReplaceAll(line, nil))
	return len(line), err
}

// untilInterrupted returns a context that the first Ctrl-C or SIGTERM ends. A
// later one kills the process, unless it is so soon as to be the same one,
// passed on by a launcher.
func untilInterrupted() (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	return ctx, stop
}
