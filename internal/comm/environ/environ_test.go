package environ

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func variables(text string) func(string) string {
	values := map[string]string{}
	for _, pair := range strings.Fields(text) {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

const (
	byHand = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=1234 "
	srun   = "SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[08-11] "
	mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=5 "
)

func TestRead(t *testing.T) {
	alone := Job{World: 1, LocalWorld: 1}
	plain := Job{Rank: 1, World: 4, LocalRank: -1, Addr: "head", Port: 1234}
	underSlurm := Job{Rank: 3, World: 8, LocalRank: 1, Addr: "n08", Port: portFor("77/0/"), ID: "77/0/"}
	underMPI := Job{Rank: 1, World: 2, LocalRank: 1, LocalWorld: 2, Addr: "localhost", Port: portFor("5/"), ID: "5/"}
	for env, want := range map[string]Job{
		"":                              alone,
		"MASTER_ADDR=head":              alone,
		"RANK=0 WORLD_SIZE=1":           alone,
		"SLURM_PROCID=0 SLURM_NTASKS=8": alone,
		"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=4294967290": alone,
		byHand:                          plain,
		byHand + mpirun + srun:          plain,
		byHand + "DDP_LAUNCHER_PORT=99": plain,
		srun:                            underSlurm,
		srun + "PMI_RANK=3 PMI_SIZE=8":  underSlurm,
		mpirun + srun:                   underMPI,
		srun + "PMI_RANK=5 PMI_SIZE=6 MASTER_ADDR=[::1] MASTER_PORT=7": {Rank: 5, World: 6, LocalRank: -1, Addr: "::1", Port: 7},
		byHand + "DDP_LAUNCHER_PORT=1234 DDP_TOKEN=t DDP_RESTART_COUNT=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4": {
			Rank: 1, World: 4, LocalRank: 1, LocalWorld: 4, Addr: "head", Port: 1234, Meeting: AtLauncher, Attempt: 2, Token: "t",
		},
		byHand + "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=1": {
			Rank: 1, World: 4, LocalRank: -1, Addr: "head", Port: 1234, Meeting: ByTorchStore, ID: "none/", Attempt: 1,
		},
	} {
		got, err := Read(variables(env))
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", env, err, diff)
		}
		if want.World > 1 && !Launched(variables(env)) {
			t.Errorf("%s: not taken for a launcher's", env)
		}
	}
	if Launched(variables("SLURM_PROCID=0 SLURM_NTASKS=8")) {
		t.Error("a batch script was taken for a rank")
	}
}

func TestReadNamesWhatIsWrong(t *testing.T) {
	for env, words := range map[string]string{
		byHand + "RANK=one":                        `RANK is "one"`,
		byHand + "RANK=4":                          "from 0 to 3",
		byHand + "RANK=-1":                         `RANK is "-1"`,
		byHand + "WORLD_SIZE=0":                    `WORLD_SIZE is "0"`,
		byHand + "WORLD_SIZE=99999999999":          "WORLD_SIZE is",
		byHand + "WORLD_SIZE=":                     "WORLD_SIZE is not",
		byHand + "RANK=":                           "RANK is not",
		byHand + "MASTER_ADDR=":                    "MASTER_ADDR is not set",
		byHand + "MASTER_ADDR=head:29500":          "without a port",
		byHand + "MASTER_PORT=":                    "MASTER_PORT is not set",
		byHand + "MASTER_PORT=70000":               `MASTER_PORT is "70000"`,
		byHand + "LOCAL_RANK=2 LOCAL_WORLD_SIZE=2": `LOCAL_RANK is "2"`,
		"RANK=1 WORLD_SIZE=1":                      `RANK is "1"`,
		mpirun + "OMPI_COMM_WORLD_SIZE=4":          "MASTER_ADDR is not set",
	} {
		if _, err := Read(variables(env)); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: got %v, want %q", env, err, words)
		}
	}
}

func TestFirstHost(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a", "gpu-a,gpu-b": "gpu-a", "node[10,20-25]": "node10", "gpu-[007-010],x": "gpu-007", "rack[1-2]n[07,10-12]-ib,spare": "rack1n07-ib",
	} {
		if got := firstHost(list); got != want {
			t.Errorf("firstHost(%q) = %q, want %q", list, got, want)
		}
	}
}
