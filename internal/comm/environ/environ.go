// Package environ works out a process's place in its job from what its launcher put in the environment.
package environ

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"net/netip"
	"strconv"
	"strings"
)

// MaxWorld bounds the number of ranks, so that a mistyped size cannot exhaust memory.
const MaxWorld = 1 << 14

// LauncherPort is the variable by which ddprun says that it hosts the rendezvous on that port.
const LauncherPort = "DDP_LAUNCHER_PORT"

// Meeting says who listens at the master address.
type Meeting uint8

// The kinds of meeting.
const (
	AtRankZero   Meeting = iota
	AtLauncher           // ddprun or ddptest hosts the rendezvous
	ByTorchStore         // torchrun's store is there; rank 0 publishes its address in it
)

// Job is a process's place in its job.
type Job struct {
	Rank, World int
	LocalRank   int // -1 if the launcher does not say
	LocalWorld  int // 0 if the launcher does not say
	Addr        string
	Port        int
	Meeting     Meeting
	// ID tells the job from others where the launcher names it. It is not secret.
	ID string
	// Attempt counts restarts.
	Attempt int
	Token   string
}

// OneHost reports whether the job is known to stay on this host.
func (j *Job) OneHost() bool {
	ip, err := netip.ParseAddr(j.Addr)
	return j.LocalWorld == j.World || j.Addr == "localhost" || err == nil && ip.IsLoopback()
}

// launcher names the variables that one family of launchers sets.
type launcher struct {
	rank, world, localRank, localWorld string
	ids                                []string
}

var (
	generic = launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", []string{"TORCHELASTIC_RUN_ID"}}
	openMPI = launcher{
		"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
		[]string{"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"},
	}
	mpich = launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", nil}
	slurm = launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}}
)

// detect tries the innermost launchers first, since they nest.
func detect(getenv func(string) string) *launcher {
	// A batch script and salloc's shell also see SLURM_PROCID, but belong to no ordinary step.
	_, err := strconv.ParseUint(getenv("SLURM_STEP_ID"), 10, 31)
	inStep := err == nil && getenv(slurm.rank) != "" && getenv(slurm.world) != ""
	switch {
	case getenv(generic.rank) != "":
		return &generic
	case getenv(openMPI.rank) != "":
		return &openMPI
	case inStep && (getenv(mpich.rank) == "" || getenv(mpich.rank) == getenv(slurm.rank) && getenv(mpich.world) == getenv(slurm.world)):
		return &slurm // srun --mpi=pmi2 sets MPICH's variables too
	case getenv(mpich.rank) != "":
		return &mpich
	case getenv(generic.world) != "":
		return &generic
	}
	return nil
}

// Launched reports whether a launcher has made this process a rank.
func Launched(getenv func(string) string) bool { return detect(getenv) != nil }

// reader keeps the first error of several reads.
type reader struct {
	getenv func(string) string
	err    error
}

func (r *reader) failf(format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
}

func (r *reader) number(name string, least, most, unset int) int {
	text := r.getenv(name)
	if text == "" {
		return unset
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		r.failf("%s is %q; it must be a whole number from %d to %d", name, text, least, most)
		return unset
	}
	return n
}

// Read returns the job that getenv describes: one rank alone, if no launcher has set anything.
func Read(getenv func(string) string) (Job, error) {
	l := detect(getenv)
	if l == nil {
		return Job{World: 1, LocalWorld: 1}, nil
	}
	r := reader{getenv: getenv}
	job := Job{Token: strings.TrimSpace(getenv("DDP_TOKEN")), Addr: strings.Trim(getenv("MASTER_ADDR"), "[]")}
	job.World = r.number(l.world, 1, MaxWorld, 0)
	job.Rank = r.number(l.rank, 0, cmp.Or(job.World, MaxWorld)-1, -1)
	switch {
	case job.World == 0:
		r.failf("%s is set but %s is not; set both, or neither to run alone", l.rank, l.world)
	case job.World == 1:
		return Job{World: 1, LocalWorld: 1}, r.err
	case job.Rank < 0:
		r.failf("%s is set but %s is not; set both, or neither to run alone", l.world, l.rank)
	}
	job.LocalWorld = r.number(l.localWorld, 1, job.World, 0)
	job.LocalRank = r.number(l.localRank, 0, cmp.Or(job.LocalWorld, job.World)-1, -1)
	job.Port = r.number("MASTER_PORT", 1, 65535, 0)
	job.Attempt = r.number("DDP_RESTART_COUNT", 0, 1<<30, r.number("TORCHELASTIC_RESTART_COUNT", 0, 1<<30, 0))
	for _, name := range l.ids {
		if id := getenv(name); id != "" {
			job.ID += id + "/"
		}
	}
	r.locate(l, &job)
	return job, r.err
}

// locate fills in the meeting place.
func (r *reader) locate(l *launcher, job *Job) {
	if l == &slurm {
		if r.getenv("SLURM_STEP_NUM_NODES") == "1" {
			job.LocalWorld = job.World
		}
		job.Addr = cmp.Or(job.Addr, firstHost(r.getenv("SLURM_STEP_NODELIST")))
	}
	if l != &generic {
		job.Port = cmp.Or(job.Port, portFor(job.ID))
		if job.LocalWorld == job.World {
			job.Addr = cmp.Or(job.Addr, "localhost")
		}
	}
	switch {
	case job.Addr == "":
		r.failf("MASTER_ADDR is not set; give all %d ranks the address of rank 0's host in it", job.World)
	case strings.Count(job.Addr, ":") == 1:
		r.failf("MASTER_ADDR is %q; it must be a host name or an IP address, without a port", job.Addr)
	case job.Port == 0:
		r.failf("MASTER_PORT is not set; give all %d ranks a port that is free on rank 0's host in it", job.World)
	case r.getenv(LauncherPort) == strconv.Itoa(job.Port):
		job.Meeting = AtLauncher
	case r.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
		job.Meeting = ByTorchStore
	}
}

// portFor picks a port from the job's name, below those that Linux hands out by itself.
func portFor(id string) int {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(id))
	return 20000 + int(hash.Sum32()%9000)
}

// firstHost returns the first name in a Slurm host list, such as "rack[1-2]n[07,10-12],spare".
func firstHost(list string) string {
	var name strings.Builder
	bracketed, skipping := false, false
	for _, c := range list {
		switch {
		case c == '[' || c == ']':
			bracketed, skipping = c == '[', false
		case c == ',' && !bracketed:
			return name.String()
		case bracketed && (c == ',' || c == '-'):
			skipping = true
		case !skipping:
			name.WriteRune(c)
		}
	}
	return name.String()
}
