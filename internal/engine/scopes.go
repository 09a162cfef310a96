package engine

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/program"
)

// groupOf returns a number that is the same for just those ranks that are together in a scope.
func groupOf(scope program.Scope, rank int, hosts []int, partners int) int {
	return [program.ScopeCount]int{
		program.Replicas: rank % partners, program.Partners: rank / partners, program.World: 0,
		program.LocalRanks: hosts[rank], program.LocalReplicas: hosts[rank]*partners + rank%partners,
	}[scope]
}

// membersOf lists the ranks that are together with one in a scope.
func membersOf(scope program.Scope, rank int, hosts []int, partners int) (members []int) {
	own := groupOf(scope, rank, hosts, partners)
	for other := range hosts {
		if groupOf(scope, other, hosts, partners) == own {
			members = append(members, other)
		}
	}
	return members
}

// hostsOf returns the host of each rank that is together with one in a scope.
func (p *Planning) hostsOf(scope program.Scope, rank int) []int {
	hosts := membersOf(scope, rank, p.hosts, p.config.Partners)
	for i, member := range hosts {
		hosts[i] = p.hosts[member]
	}
	return hosts
}

// place works out a rank's place in every scope, from the host of each rank.
func (c *PlanConfig) place(rank int, hosts []int) error {
	if len(hosts)%c.Partners != 0 {
		return fmt.Errorf("WithTensorParallel: %d ranks do not divide into groups of %d", len(hosts), c.Partners)
	}
	for scope := range program.ScopeCount {
		members := membersOf(scope, rank, hosts, c.Partners)
		c.Plan.Scopes[scope] = distribute.Member{Rank: slices.Index(members, rank), Size: len(members)}
	}
	if !c.Hybrid {
		return nil
	}
	c.Plan.HostSizes = make([]int, slices.Max(hosts)+1)
	for other, host := range hosts {
		if first := other - other%c.Partners; hosts[first] != host {
			return fmt.Errorf("WithHybridSharding: the tensor-parallel partners %d and %d are on different hosts; "+
				"give every host a multiple of %d consecutive ranks", first, other, c.Partners)
		}
		c.Plan.HostSizes[host]++
	}
	return nil
}

// Hosts returns the number of hosts.
func (p *Planning) Hosts() int { return slices.Max(p.hosts) + 1 }
