package rendezvous

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const loopback = "127.0.0.1"

// participant is what a process's groups of one job have in common: its identity and, on rank 0, the server.
type participant struct {
	process string
	turn    chan struct{}

	mu     sync.Mutex
	groups int
	server *Server
	port   int
}

var participants struct {
	sync.Mutex
	byJob map[environ.Job]*participant
}

func participantOf(job environ.Job) *participant {
	participants.Lock()
	defer participants.Unlock()
	if participants.byJob == nil {
		participants.byJob = map[environ.Job]*participant{}
	}
	if participants.byJob[job] == nil {
		participants.byJob[job] = &participant{process: rand.Text(), turn: make(chan struct{}, 1)}
	}
	return participants.byJob[job]
}

// masterHost keeps a job of one host on loopback, whatever its launcher calls the host.
func masterHost(job environ.Job) string {
	if ip, err := netip.ParseAddr(job.Addr); job.OneHost() && (err != nil || !ip.IsLoopback()) {
		return loopback
	}
	return job.Addr
}

func master(job environ.Job) string { return net.JoinHostPort(masterHost(job), strconv.Itoa(job.Port)) }

func hostOf(address net.Addr) string {
	return address.(*net.TCPAddr).AddrPort().Addr().Unmap().String()
}

// enter starts the server if this rank hosts it and has not yet.
func (p *participant) enter(ctx context.Context, config *Config) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if config.hosts() && p.server == nil {
		// A name may resolve differently elsewhere, and an address may be translated on the way.
		host, port := "", config.Port
		if config.OneHost() {
			host = masterHost(config.Job)
		}
		if config.Meeting == environ.ByTorchStore {
			port = 0
		}
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		if err != nil {
			return p.explain(ctx, config, err)
		}
		p.port = listener.Addr().(*net.TCPAddr).Port
		p.server = Serve(listener, config.World, config.key, config.Logger)
	}
	p.groups++
	return nil
}

// explain finds out whether the port is held by another rank 0 of this job, which then learns of it too.
func (p *participant) explain(ctx context.Context, config *Config, cause error) error {
	const patience = 500 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := wire.Dial(ctx, "tcp", master(config.Job), config.key, func(net.Conn) (hello, error) {
		return hello{World: config.World, Process: p.process, Attempt: config.Attempt}, nil
	})
	if err == nil {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(patience))
		a, err := wire.Read[answer](conn, wire.SmallMessage)
		if err == nil && a.Failure != nil && errors.Is(a.Failure.Decode(), fault.ErrDuplicateRank) {
			return fault.New(0, fault.ErrDuplicateRank,
				"two processes claim rank 0 at %s, so the port is taken; give each process its own RANK, and each job its own MASTER_PORT", master(config.Job))
		}
	}
	return fault.New(0, fault.ErrListen, "rank 0 cannot listen on port %d (%w); set MASTER_PORT to a free port on all ranks", config.Port, cause)
}

func (p *participant) leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.groups--
	if p.groups == 0 && p.server != nil {
		p.server.Close()
		p.server = nil
	}
}

// locate returns the server's address.
func (p *participant) locate(ctx context.Context, config *Config) (string, error) {
	if config.Meeting != environ.ByTorchStore {
		return master(config.Job), nil
	}
	store, err := dialStore(ctx, master(config.Job))
	if err != nil {
		return "", fmt.Errorf("torchrun's store: %w", err)
	}
	defer store.close()
	// Each agent counts its own restarts, so the key cannot hold that count. A new
	// rank 0 overwrites the address, and until then the others find it dead and ask again.
	key := "/lockstep/" + config.ID + "address"
	if !config.hosts() {
		return store.get(key)
	}
	host := hostOf(store.conn.LocalAddr())
	if store.conn.LocalAddr().(*net.TCPAddr).IP.IsLoopback() {
		host = masterHost(config.Job)
	}
	address := net.JoinHostPort(host, strconv.Itoa(p.port))
	return address, store.set(key, address)
}

// interfaceAddress returns the address of the named interface, preferring IPv4. An address names itself.
func interfaceAddress(name string) (string, error) {
	if _, err := netip.ParseAddr(name); err == nil {
		return name, nil
	}
	device, err := net.InterfaceByName(name)
	if err != nil {
		return "", fmt.Errorf("interface %q (DDP_INTERFACE): %w", name, err)
	}
	addresses, err := device.Addrs()
	if err != nil {
		return "", fmt.Errorf("interface %q (DDP_INTERFACE): %w", name, err)
	}
	var best net.IP
	for _, address := range addresses {
		network, ok := address.(*net.IPNet)
		if ok && best.To4() == nil && (network.IP.To4() != nil || !network.IP.IsLinkLocalUnicast()) {
			best = network.IP
		}
	}
	if best == nil {
		return "", fmt.Errorf("interface %q (DDP_INTERFACE) has no address", name)
	}
	return best.String(), nil
}
