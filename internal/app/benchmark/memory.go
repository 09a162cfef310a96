package benchmark

import (
	"fmt"
	"os"
	"strings"
)

// peakRSS returns the most memory that this process has held, in bytes, or 0
// where there is no /proc. Getrusage would include the peak of its parent.
func peakRSS() int64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes int64
	_, _ = fmt.Sscan(line, &kibibytes)
	return kibibytes << 10
}
