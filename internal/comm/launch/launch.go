// Package launch starts a host's ranks of a job, and sees that they end together.
package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// DefaultPort is where a job of several hosts meets unless told otherwise.
const DefaultPort = 29500

// Config describes a job. Only Command and Nproc are required.
type Config struct {
	// Command is the program and its arguments.
	Command []string
	// Dir is the ranks' working directory, and Env is added to their environment.
	Dir string
	Env []string

	// Nproc is the number of ranks on each host.
	Nproc int
	// Nodes is the number of hosts, and NodeRank this one's number.
	Nodes, NodeRank int
	// MasterAddr and MasterPort are where rank 0 listens. With one host and no
	// port, the launcher holds a free port on loopback and hosts the rendezvous there.
	MasterAddr string
	MasterPort int

	// MaxRestarts is how often a failed job is started again.
	MaxRestarts int
	// Grace is how long ranks get to end by themselves after one has failed. The default is a second.
	Grace time.Duration
	// ForwardSignals passes this process's signals on, each exactly once, and
	// waits for the ranks to act on them. A second interrupt kills the ranks.
	ForwardSignals bool

	// Stdin goes to rank 0, unless it is a terminal.
	Stdin *os.File
	// Stdout and Stderr take the ranks' output in whole lines. Lines of Stderr
	// are labelled by rank, and those of Stdout only with LabelStdout.
	Stdout, Stderr io.Writer
	LabelStdout    bool
	// PlainRankZero hands Stdout and Stderr to rank 0 as they are, so that it can draw on a terminal.
	PlainRankZero bool
	// Capture, if set, takes each rank's output of both kinds, in place of the above.
	Capture func(rank int) io.Writer
	// Logger is told of restarts and refused processes.
	Logger zerolog.Logger
}

// Launched reports whether this process is already a rank, under any launcher.
func Launched() bool { return environ.Launched(os.Getenv) }

// Validate reports what is wrong with c, in terms of ddprun's flags.
func (c *Config) Validate() error {
	nodes := cmp.Or(c.Nodes, 1)
	switch {
	case len(c.Command) == 0:
		return errors.New("there is no command to run")
	case c.Nproc < 1:
		return fmt.Errorf("--nproc is %d; it must be at least 1", c.Nproc)
	case nodes < 1:
		return fmt.Errorf("--nnodes is %d; it must be at least 1", c.Nodes)
	case c.Nproc > environ.MaxWorld/nodes:
		return fmt.Errorf("--nproc times --nnodes may be %d at most", environ.MaxWorld)
	case c.NodeRank < 0 || c.NodeRank >= nodes:
		return fmt.Errorf("--node-rank is %d; with --nnodes %d it must be from 0 to %d", c.NodeRank, nodes, nodes-1)
	case nodes > 1 && c.MasterAddr == "":
		return errors.New("several hosts need --master-addr, the address of the one with --node-rank 0")
	case c.MasterPort < 0 || c.MasterPort > 65535:
		return fmt.Errorf("--master-port is %d; it must be from 1 to 65535", c.MasterPort)
	case c.MaxRestarts < 0:
		return fmt.Errorf("--max-restarts is %d; it cannot be negative", c.MaxRestarts)
	}
	return nil
}

// Run runs the job and returns nil once every rank here has exited with status
// 0. If one fails, Run ends the rest and returns a *Failure. If ctx ends, it
// ends them all. No rank outlives Run, or this process.
func Run(ctx context.Context, config Config) error {
	if err := config.Validate(); err != nil {
		return err
	}
	config.Nodes, config.Grace = cmp.Or(config.Nodes, 1), cmp.Or(config.Grace, time.Second)
	var signals chan os.Signal
	if config.ForwardSignals {
		signals = make(chan os.Signal, 8)
		defer catchSignals(signals)()
	}
	for restarts := 0; ; restarts++ {
		a := &attempt{Config: &config, restarts: restarts, signals: signals}
		err := a.run(ctx)
		var failure *Failure
		if !errors.As(err, &failure) || restarts == config.MaxRestarts || !a.interruptedAt.IsZero() {
			return err
		}
		config.Logger.Warn().Msgf("restarting the job (%d of %d), because %v", restarts+1, config.MaxRestarts, failure)
	}
}

// meetingPlace returns the variables that all ranks share, and the rendezvous if this process hosts it.
func (a *attempt) meetingPlace() ([]string, *rendezvous.Server, error) {
	// What an outer launcher said of its own job would mislead these ranks.
	env := slices.DeleteFunc(append(os.Environ(), a.Env...), func(variable string) bool {
		return strings.HasPrefix(variable, "TORCHELASTIC_") || strings.HasPrefix(variable, environ.LauncherPort+"=")
	})
	token := ""
	for _, variable := range env {
		if value, ok := strings.CutPrefix(variable, "DDP_TOKEN="); ok {
			token = strings.TrimSpace(value)
		}
	}
	if token == "" && a.Nodes == 1 {
		token = rand.Text()
		env = append(env, "DDP_TOKEN="+token)
	}
	port := cmp.Or(a.MasterPort, DefaultPort)
	var server *rendezvous.Server
	if a.Nodes == 1 && a.MasterPort == 0 {
		key, err := wire.NewKey(token, "")
		if err != nil {
			return nil, nil, err
		}
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, nil, fmt.Errorf("listen on loopback: %w", err)
		}
		port = listener.Addr().(*net.TCPAddr).Port
		server = rendezvous.Serve(listener, a.Nproc, key, a.Logger)
		env = append(env, environ.LauncherPort+"="+strconv.Itoa(port))
	}
	addr := cmp.Or(a.MasterAddr, "127.0.0.1")
	if server != nil {
		addr = "127.0.0.1"
	}
	return append(env,
		"MASTER_ADDR="+addr, "MASTER_PORT="+strconv.Itoa(port),
		"WORLD_SIZE="+strconv.Itoa(a.Nodes*a.Nproc), "LOCAL_WORLD_SIZE="+strconv.Itoa(a.Nproc),
		"DDP_RESTART_COUNT="+strconv.Itoa(a.restarts),
	), server, nil
}
