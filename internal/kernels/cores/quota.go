package cores

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// quota is the tightest limit that Linux's control groups put on a process's CPU
// time. GOMAXPROCS does not tell it: Go rounds a quota up, and never to less than 2.
type quota struct {
	cores  float64 // 0 if there is no limit
	folder string  // of the group that sets it
}

var ownQuota = sync.OnceValue(func() quota { return readQuota(os.DirFS("/")) })

// QuotaID is equal in the processes of one machine that share a CPU quota, and
// is 0 in one that has none.
func QuotaID() uint64 {
	if ownQuota().cores == 0 {
		return 0
	}
	// Containers see one group under different names, but with one inode.
	return inode("/" + ownQuota().folder)
}

func readQuota(root fs.FS) (tightest quota) {
	for _, mount := range fieldsOfLines(root, "proc/self/mountinfo") {
		// ID parent device root point options ... - type source options
		dash := slices.Index(mount, "-")
		if dash < 5 || len(mount) < dash+4 {
			continue
		}
		var controller string // version 2 names none
		switch kind, options := mount[dash+1], strings.Split(mount[dash+3], ","); {
		case kind == "cgroup" && slices.Contains(options, "cpu"):
			controller = "cpu"
		case kind != "cgroup2":
			continue
		}
		below, mounted := strings.CutPrefix(ownGroup(root, controller), mount[3])
		if !mounted {
			continue
		}
		point := path.Clean(strings.TrimPrefix(mount[4], "/"))
		for folder := path.Join(point, below); len(folder) >= len(point) && folder != "."; folder = path.Dir(folder) {
			cores := limit(root, folder)
			if cores > 0 && (tightest.cores == 0 || cores <= tightest.cores) {
				tightest = quota{cores, folder}
			}
		}
	}
	return tightest
}

// ownGroup returns this process's group in a controller's hierarchy.
func ownGroup(root fs.FS, controller string) string {
	text, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.SplitSeq(string(text), "\n") {
		parts := strings.SplitN(line, ":", 3)
		if len(parts) == 3 && slices.Contains(strings.Split(parts[1], ","), controller) {
			return parts[2]
		}
	}
	return ""
}

// limit returns the cores that one group allows, and no more than 0 for any number.
func limit(root fs.FS, folder string) float64 {
	var words []string // the time allowed, and the period
	for _, name := range []string{"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"} {
		words = append(words, slices.Concat(fieldsOfLines(root, path.Join(folder, name))...)...)
	}
	if len(words) != 2 {
		return 0
	}
	allowed, _ := strconv.ParseFloat(words[0], 64)
	period, _ := strconv.ParseFloat(words[1], 64)
	if period <= 0 {
		return 0
	}
	return allowed / period
}

// fieldsOfLines takes a file that cannot be read for an empty one.
func fieldsOfLines(root fs.FS, name string) (lines [][]string) {
	text, _ := fs.ReadFile(root, name)
	for line := range strings.Lines(string(text)) {
		lines = append(lines, strings.Fields(line))
	}
	return lines
}
