package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/lockstep/lockstep/internal/comm/rendezvous"
)

const (
	// killDelay is how long ranks get between SIGTERM and SIGKILL.
	killDelay = 2 * time.Second
	// interruptGrace replaces Config.Grace after a signal, when ranks may be saving their work.
	interruptGrace = 30 * time.Second
	// echoWindow is how long a repeated signal counts as the same one: timeout(1), for one, sends two.
	echoWindow = 250 * time.Millisecond
)

// attempt is one start of the job.
type attempt struct {
	*Config
	restarts int
	signals  chan os.Signal

	ranks         *processGroup
	relays        relays
	exits         chan *process
	running       int
	ended         []*process // in order of exit
	interruptedAt time.Time
	ending        bool // the launcher has told the ranks to end
}

type process struct {
	rank      int
	command   *exec.Cmd
	lastWords *lastWords
	told      bool // it exited only after the launcher told it to
}

func (a *attempt) run(ctx context.Context) error {
	// The kernel signals a child when the thread that made it ends, so that thread must stay.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	env, server, err := a.meetingPlace()
	if err != nil {
		return err
	}
	if server != nil {
		defer server.Close()
	}
	a.ranks, a.exits = newProcessGroup(), make(chan *process, a.Nproc)
	var waiting sync.WaitGroup
	for local := 0; local < a.Nproc && err == nil; local++ {
		var p *process
		if p, err = a.start(local, env); err == nil {
			a.running++
			waiting.Go(func() {
				_ = p.command.Wait() // ProcessState has the outcome
				a.exits <- p
			})
		}
	}
	if err == nil {
		err = a.supervise(ctx, server)
	}
	a.ranks.killAll()
	waiting.Wait()
	a.relays.finish()
	if err != nil {
		return err
	}
	return a.verdict(server)
}

func (a *attempt) start(local int, env []string) (*process, error) {
	p := &process{rank: a.NodeRank*a.Nproc + local, command: exec.Command(a.Command[0], a.Command[1:]...), lastWords: new(lastWords)}
	p.command.Dir = a.Dir
	p.command.Env = append(slices.Clip(env), "RANK="+strconv.Itoa(p.rank), "LOCAL_RANK="+strconv.Itoa(local))
	// Ranks are not in the terminal's foreground, so reading it would stop them.
	if p.rank == 0 && a.Stdin != nil && !term.IsTerminal(int(a.Stdin.Fd())) {
		p.command.Stdin = a.Stdin
	}
	closeEnds, err := a.connectOutput(p)
	defer closeEnds()
	if err == nil {
		err = a.ranks.start(p.command)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot start rank %d: %w", p.rank, err)
	}
	return p, nil
}

// supervise returns when all ranks have exited, with ctx's error if that is why.
func (a *attempt) supervise(ctx context.Context, server *rendezvous.Server) (err error) {
	var terminate, kill <-chan time.Time
	cancelled := ctx.Done()
	for a.running > 0 {
		select {
		case p := <-a.exits:
			a.running--
			p.told = a.ending
			a.ended = append(a.ended, p)
			if server != nil {
				server.Exited(p.rank)
			}
			if !p.command.ProcessState.Success() && terminate == nil {
				terminate = time.After(a.grace())
			}
		case signal := <-a.signals:
			a.forward(signal)
		case <-cancelled:
			cancelled, terminate, err = nil, time.After(0), context.Cause(ctx)
		case <-terminate:
			a.ending, kill = true, time.After(killDelay)
			a.ranks.signal(syscall.SIGTERM)
		case <-kill:
			a.ranks.signal(syscall.SIGKILL)
		}
	}
	return err
}

func (a *attempt) grace() time.Duration {
	if a.interruptedAt.IsZero() {
		return a.Grace
	}
	return max(a.Grace, interruptGrace)
}

func (a *attempt) forward(signal os.Signal) {
	switch {
	case !slices.Contains(interrupts, signal):
		a.ranks.relay(signal)
	case a.interruptedAt.IsZero():
		a.interruptedAt = time.Now()
		a.ranks.relay(signal)
	case time.Since(a.interruptedAt) > echoWindow:
		a.ranks.signal(syscall.SIGKILL)
	}
}

var interrupts = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}
