package comm

import (
	"fmt"
	"math/big"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// identifyHost names the running kernel, and the host within it: each network
// namespace counts as one.
func identifyHost() (machine, host string) {
	name, _ := os.Hostname()
	machine = name
	if boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id"); err == nil {
		machine = strings.TrimSpace(string(boot))
	}
	network, _ := os.Readlink("/proc/self/ns/net")
	// Virtual machines restored from one snapshot share a boot id, so the name counts too.
	return machine, fmt.Sprint(machine, "/", name, "/", network)
}

// allowedCores returns a bit for each core that this process may run on.
func allowedCores() *big.Int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) != nil {
		return everyCore()
	}
	cores := new(big.Int)
	for core, left := 0, set.Count(); left > 0; core++ {
		if set.IsSet(core) {
			cores.SetBit(cores, core, 1)
			left--
		}
	}
	return cores
}
