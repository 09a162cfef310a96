package ddptest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/lockstep/lockstep/internal/comm/launch"
	"github.com/lockstep/lockstep/internal/comm/mpi"
)

// redirect runs its arguments with their output in a file for the rank, in the directory $0.
const redirect = `exec "$@" >"$0/output.${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" 2>&1`

// runUnderMPI is launch.Run by way of mpirun.
func runUnderMPI(t *testing.T, config launch.Config, dir string) error {
	t.Helper()
	if !mpi.Built {
		t.Skip("the MPI backend needs -tags mpi")
	}
	mpirun, err := exec.LookPath("mpirun")
	if err != nil {
		t.Skip("the MPI backend needs mpirun")
	}
	command := exec.Command(mpirun, append([]string{"-n", strconv.Itoa(config.Nproc), "sh", "-c", redirect, dir}, config.Command...)...)
	command.Dir = config.Dir
	// A test may run as root, and with more ranks than cores. Open MPI 4 and 5 spell this differently.
	command.Env = append(command.Environ(),
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
		"OMPI_MCA_rmaps_base_oversubscribe=1", "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
		"OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none",
		"OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_btl_tcp_if_include=lo",
		"RANK=", "MASTER_ADDR=", "MASTER_PORT=")
	command.Env = append(command.Env, config.Env...)
	said, err := command.CombinedOutput()
	for rank := range config.Nproc {
		output, _ := os.ReadFile(filepath.Join(dir, "output."+strconv.Itoa(rank)))
		_, _ = config.Capture(rank).Write(output)
	}
	if err != nil {
		return fmt.Errorf("mpirun: %w\n%s", err, said)
	}
	return nil
}
