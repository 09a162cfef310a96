package comm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"math/big"
	"math/bits"
	"os"
	"runtime"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/mesh"
	"github.com/lockstep/lockstep/internal/comm/mpi"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/comm/secret"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// meet finds the other ranks and starts watching its neighbours among them.
func (j *job) meet(ctx context.Context, config Config) (err error) {
	var tokenFile string
	if config.Token == "" {
		config.Token, tokenFile, err = secret.Default(config.OneHost())
		if err != nil {
			return err
		}
	}
	machine, host := identifyHost()
	self := rendezvous.Member{
		Machine: digest(machine), Host: digest(cmp.Or(config.Host, host)), User: os.Getuid(), Cores: allowedCores().Bytes(), Quota: cores.QuotaID(),
		Backend: string(config.Backend), Encrypt: !config.Plain, PeerTimeout: config.PeerTimeout,
	}
	sharesMemory := config.Backend != TCP && config.Backend != NCCL && shm.Supported()
	j.mesh = mesh.New(j.life, j.end, mesh.Config{
		Rank: j.rank, JoinTimeout: config.JoinTimeout, PeerTimeout: config.PeerTimeout, Encrypt: self.Encrypt, Logger: config.Logger,
		Started: j.started, Departed: j.wakeEngines, Answer: j.answer, Via: config.Via,
	})
	j.membership, err = rendezvous.Join(ctx, rendezvous.Config{
		Job: config.Job, TokenFile: tokenFile, Timeout: config.JoinTimeout, Interface: config.Interface, Logger: config.Logger,
		Introduce: func(listenOn string) (_ rendezvous.Member, err error) {
			self.Port, self.Socket, err = j.mesh.Listen(listenOn, sharesMemory)
			return self, err
		},
	})
	if err != nil {
		return err
	}
	j.roster = j.membership.Members
	if err := j.checkSettings(); err != nil {
		return err
	}
	j.survey(config)
	topology := route.NewTopology(j.hostsOf(allRanks(config.World)))
	if topology.Interleaved() && j.rank == 0 {
		j.logger.Warn().Msg("the ranks of a host are not consecutive, so each sends across the network by itself; " +
			"number them host by host, as mpirun --map-by slot and srun --distribution=block do")
	}
	if err := j.mesh.Start(ctx, j.membership, config.Token, topology.Neighbours(j.rank)); err != nil || config.Backend != MPI {
		return err
	}
	j.mpi, err = mpi.Open(config.Rank, config.World)
	if err != nil {
		j.fail(fault.New(j.rank, fault.ErrAborted, "rank %d cannot use MPI: %w", j.rank, err))
		return context.Cause(j.life)
	}
	return nil
}

// digest shortens a name that is only ever compared, since every rank gets every other's.
func digest(name string) string {
	sum := sha256.Sum256([]byte(name))
	return base64.RawStdEncoding.EncodeToString(sum[:12])
}

// checkSettings gives the same verdict on every rank.
func (j *job) checkSettings() error {
	first := &j.roster[0]
	for rank := 1; rank < len(j.roster); rank++ {
		switch member := &j.roster[rank]; {
		case member.Backend != first.Backend:
			return fault.New(rank, fault.ErrMismatch, "rank %d asked for the backend %q, but rank 0 for %q; give all ranks the same", rank, member.Backend, first.Backend)
		case member.Encrypt != first.Encrypt:
			return fault.New(rank, fault.ErrMismatch, "one of rank %d and rank 0 has turned encryption off, and the other has not; give all ranks the same DDP_ENCRYPT", rank)
		}
	}
	for rank := 1; j.backend == SharedMemory && rank < len(j.roster); rank++ {
		if !first.SharesMemory(&j.roster[rank]) {
			return fault.New(rank, fault.ErrMismatch,
				"rank %d cannot share memory with rank 0, which takes one Linux host, network namespace and user; use the backend auto or tcp", rank)
		}
	}
	return nil
}

// hostsOf numbers the hosts of the given job ranks.
func (j *job) hostsOf(members []int) []int {
	hosts := make([]int, len(members))
	if len(members) == 1 {
		return hosts
	}
	numbers := map[string]int{}
	for i, rank := range members {
		name := j.roster[rank].Host
		if _, known := numbers[name]; !known {
			numbers[name] = len(numbers)
		}
		hosts[i] = numbers[name]
	}
	return hosts
}

// survey works out how the ranks are spread over hosts and cores.
func (j *job) survey(config Config) {
	if config.Host != "" {
		config.LocalRank, config.LocalWorld = -1, 0 // the launcher knows only the real host
	}
	self := j.roster[j.rank]
	allowed, onHost := new(big.Int).SetBytes(self.Cores), 0
	for rank, member := range j.roster {
		if member.Machine == self.Machine && new(big.Int).And(allowed, new(big.Int).SetBytes(member.Cores)).Sign() != 0 {
			j.sharers.Cores++
		}
		if member.Machine == self.Machine && member.Quota == self.Quota {
			j.sharers.Quota++
		}
		if member.Host == self.Host {
			onHost++
			if rank < j.rank {
				j.localRank++
			}
		}
	}
	count := 0
	for _, word := range allowed.Bits() {
		count += bits.OnesCount(uint(word))
	}
	j.crowded, j.spareCore = j.sharers.Cores > count, j.sharers.Cores < count
	j.localWorld = cmp.Or(config.LocalWorld, max(onHost, config.LocalRank+1))
	if config.LocalRank >= 0 {
		j.localRank = config.LocalRank
	}
}

func everyCore() *big.Int {
	one := big.NewInt(1)
	return new(big.Int).Sub(new(big.Int).Lsh(one, uint(runtime.NumCPU())), one)
}
