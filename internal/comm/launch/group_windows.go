package launch

import (
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// processGroup is the ranks and their descendants, in a job object that kills them when the launcher's handle closes.
type processGroup struct {
	job windows.Handle
	err error
}

func newProcessGroup() *processGroup {
	job, err := windows.CreateJobObject(nil, nil)
	if err == nil {
		var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
		limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
		_, err = windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	}
	return &processGroup{job, err}
}

func (g *processGroup) start(command *exec.Cmd) error {
	if g.err != nil {
		return g.err
	}
	if err := command.Start(); err != nil {
		return err
	}
	// This fails only for a process that has already exited.
	_ = command.Process.WithHandle(func(process uintptr) { _ = windows.AssignProcessToJobObject(g.job, windows.Handle(process)) })
	return nil
}

// signal can only kill.
func (g *processGroup) signal(syscall.Signal) { _ = windows.TerminateJobObject(g.job, 1) }

// relay has nothing to do: the console signals every process attached to it.
func (g *processGroup) relay(os.Signal) {}

func (g *processGroup) killAll() {
	g.signal(syscall.SIGKILL)
	_ = windows.CloseHandle(g.job)
}

func catchSignals(c chan os.Signal) (stop func()) {
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM)
	return func() { signal.Stop(c) }
}

// readWithoutWaiting is never needed, since pipes have no deadlines here.
func readWithoutWaiting(*os.File, []byte) (int, error) { return 0, io.EOF }
