package cores

import "runtime"

// Sharers counts the ranks, this one included, that draw on what this one may use.
type Sharers struct {
	// Cores is the ranks on this machine that may run on any of this one's cores.
	Cores int
	// Quota is the ranks on this machine that have this one's QuotaID.
	Quota int
}

// Threads returns how many threads a rank computes on by default: its share of
// the cores that it is bound to and of its CPU quota, and at most GOMAXPROCS.
func Threads(sharers Sharers) int {
	return threads(runtime.NumCPU(), ForKernels(), ownQuota().cores, sharers)
}

// nearlyWhole is the part of a core that is worth a thread. Threads spin between
// kernels, so one with less would use up the quota and have all of them stopped.
const nearlyWhole = 0.75

func threads(allowed, procs int, quota float64, sharers Sharers) int {
	n := min(allowed/max(sharers.Cores, 1), procs)
	if quota > 0 {
		n = min(n, int(quota/float64(max(sharers.Quota, 1))+1-nearlyWhole))
	}
	return max(n, 1)
}
