package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/mpi"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
)

func (a *app) doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use: "doctor", Short: "List the CPU features, transports and libraries found", Args: cobra.NoArgs,
		Long: "List what this build can use on this machine. It fails if the environment has a setting that would stop a run.",
		RunE: a.work(func() error {
			launcher, launcherErr := describeLauncher()
			lines := append([]string{
				fmt.Sprintf("ddptrain %s, %s, %s/%s", version(), runtime.Version(), runtime.GOOS, runtime.GOARCH),
				fmt.Sprintf("CPU: %d cores; instruction sets %v; the kernels use %v", runtime.NumCPU(), isa.Available(), isa.Active()),
				"Transport shm: " + describeSharedMemory(),
				"Transport tcp: available",
				"Transport mpi: " + describeMPI(),
				"Launcher: " + launcher,
			}, cuda.Probe()...)
			_, err := fmt.Println(strings.Join(lines, "\n"))
			return errors.Join(isa.Check(), launcherErr, err)
		}),
	}
}

func describeSharedMemory() string {
	buffer, file, err := shm.NewBuffer(os.Getpagesize())
	if err != nil {
		return fmt.Sprintf("not available (%v), so ranks of one host use tcp", err)
	}
	buffer.Release()
	file.Close()
	return "available"
}

func describeMPI() string {
	if mpi.Built {
		return "available under mpirun"
	}
	return mpi.ErrNotBuilt.Error()
}

func describeLauncher() (string, error) {
	job, err := environ.Read(os.Getenv)
	switch {
	case err != nil:
		return "its variables cannot be used", err
	case !environ.Launched(os.Getenv):
		return "none", nil
	}
	return fmt.Sprintf("this is rank %d of %d", job.Rank, job.World), nil
}
