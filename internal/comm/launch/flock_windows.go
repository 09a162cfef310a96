package launch

import (
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// flock is the ranks and their descendants, in a job object that kills them when the launcher's handle closes.
type flock struct {
	job windows.Handle
	err error
}

func newFlock() *flock {
	job, err := windows.CreateJobObject(nil, nil)
	if err == nil {
		var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
		limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
		_, err = windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	}
	return &flock{job, err}
}

func (f *flock) start(command *exec.Cmd) error {
	if f.err != nil {
		return f.err
	}
	if err := command.Start(); err != nil {
		return err
	}
	// This fails only for a process that has already exited.
	_ = command.Process.WithHandle(func(process uintptr) { _ = windows.AssignProcessToJobObject(f.job, windows.Handle(process)) })
	return nil
}

// signal can only kill.
func (f *flock) signal(syscall.Signal) { _ = windows.TerminateJobObject(f.job, 1) }

// relay has nothing to do: the console signals every process attached to it.
func (f *flock) relay(os.Signal) {}

func (f *flock) disband() {
	f.signal(syscall.SIGKILL)
	_ = windows.CloseHandle(f.job)
}

func catchSignals(c chan os.Signal) (stop func()) {
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM)
	return func() { signal.Stop(c) }
}
