//go:build unix

package launch

import (
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// guardScript waits for the launcher's end of a pipe to close, as it does
// however the launcher dies, and then kills its own process group.
const guardScript = `trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTOU; read -r line; kill -s KILL 0`

// flock is the ranks and their descendants, in a process group of their own.
// A terminal does not signal that group, so each signal arrives once, by the launcher.
type flock struct {
	guard    *exec.Cmd // leads the group; nil on a system with no shell
	lifeline io.Closer
	id       int
}

func newFlock() *flock {
	guard := exec.Command("/bin/sh", "-c", guardScript, "lockstep-guard")
	guard.Env, guard.SysProcAttr = []string{}, &syscall.SysProcAttr{Setpgid: true}
	lifeline, err := guard.StdinPipe()
	if err != nil || guard.Start() != nil {
		return &flock{}
	}
	return &flock{guard: guard, lifeline: lifeline, id: guard.Process.Pid}
}

func (f *flock) start(command *exec.Cmd) error {
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: f.id}
	dieWithParent(command.SysProcAttr)
	err := command.Start()
	if err == nil && f.id == 0 {
		f.id = command.Process.Pid
	}
	return err
}

// signal also wakes stopped ranks, or they could not act on it.
func (f *flock) signal(signal syscall.Signal) {
	if f.id != 0 {
		_ = syscall.Kill(-f.id, signal)
		_ = syscall.Kill(-f.id, syscall.SIGCONT)
	}
}

// relay passes on a signal that the launcher received.
func (f *flock) relay(received os.Signal) {
	_ = syscall.Kill(-f.id, received.(syscall.Signal))
	if received == syscall.SIGTSTP {
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	}
}

// disband kills whatever is left.
func (f *flock) disband() {
	f.signal(syscall.SIGKILL)
	if f.guard != nil {
		_ = f.lifeline.Close()
		_ = f.guard.Wait()
	}
}

func catchSignals(c chan os.Signal) (stop func()) {
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(c, syscall.SIGHUP)
	}
	return func() { signal.Stop(c) }
}
