//go:build unix

package launch

import (
	"cmp"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// guardScript waits for the launcher's end of a pipe to close, as it does
// however the launcher dies, and then kills its own process group.
const guardScript = `trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTOU; read -r line; kill -s KILL 0`

// processGroup is the ranks and their descendants, in a process group of their own.
// A terminal does not signal that group, so each signal arrives once, by the launcher.
type processGroup struct {
	guard    *exec.Cmd // leads the group; nil on a system with no shell
	lifeline io.Closer
	id       int
}

func newProcessGroup() *processGroup {
	guard := exec.Command("/bin/sh", "-c", guardScript, "lockstep-guard")
	guard.Env, guard.SysProcAttr = []string{}, &syscall.SysProcAttr{Setpgid: true}
	lifeline, err := guard.StdinPipe()
	if err != nil || guard.Start() != nil {
		return &processGroup{}
	}
	return &processGroup{guard: guard, lifeline: lifeline, id: guard.Process.Pid}
}

func (g *processGroup) start(command *exec.Cmd) error {
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: g.id}
	dieWithParent(command.SysProcAttr)
	err := command.Start()
	if err == nil && g.id == 0 {
		g.id = command.Process.Pid
	}
	return err
}

// signal also wakes stopped ranks, or they could not act on it.
func (g *processGroup) signal(signal syscall.Signal) {
	if g.id != 0 {
		_ = syscall.Kill(-g.id, signal)
		_ = syscall.Kill(-g.id, syscall.SIGCONT)
	}
}

// relay passes on a signal that the launcher received.
func (g *processGroup) relay(received os.Signal) {
	_ = syscall.Kill(-g.id, received.(syscall.Signal))
	if received == syscall.SIGTSTP {
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	}
}

// killAll kills whatever is left.
func (g *processGroup) killAll() {
	g.signal(syscall.SIGKILL)
	if g.guard != nil {
		_ = g.lifeline.Close()
		_ = g.guard.Wait()
	}
}

func catchSignals(c chan os.Signal) (stop func()) {
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(c, syscall.SIGHUP)
	}
	return func() { signal.Stop(c) }
}

// readWithoutWaiting reads a pipe that the runtime has made non-blocking, and takes an empty one to have ended.
func readWithoutWaiting(pipe *os.File, p []byte) (n int, err error) {
	raw, err := pipe.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { n, _ = syscall.Read(int(fd), p) })
	}
	if n <= 0 {
		return 0, cmp.Or(err, io.EOF)
	}
	return n, nil
}
