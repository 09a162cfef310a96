package cores

import (
	"testing"
	"testing/fstest"
)

func TestThreads(t *testing.T) {
	for _, c := range []struct {
		name           string
		allowed, procs int
		quota          float64
		sharers        Sharers
		want           int
	}{
		{"alone", 16, 16, 0, Sharers{}, 16},
		{"four unbound ranks", 16, 16, 0, Sharers{4, 4}, 4},
		{"eight tasks, each bound to eight cores", 8, 8, 0, Sharers{1, 8}, 8},
		{"two of four ranks on each socket", 32, 32, 0, Sharers{2, 4}, 16},
		{"more ranks than cores", 2, 2, 0, Sharers{4, 4}, 1},
		{"GOMAXPROCS is each process's own", 16, 4, 0, Sharers{2, 2}, 4},
		{"half a core", 64, 2, 0.5, Sharers{1, 1}, 1},
		{"one and a half cores", 64, 2, 1.5, Sharers{1, 1}, 1},
		{"nearly two cores", 64, 2, 1.9, Sharers{1, 1}, 2},
		{"four ranks in one container", 64, 8, 8, Sharers{4, 4}, 2},
		{"four ranks with a container each", 64, 8, 8, Sharers{4, 1}, 8},
		{"bound ranks in one container", 8, 8, 8, Sharers{1, 4}, 2},
	} {
		if got := threads(c.allowed, c.procs, c.quota, c.sharers); got != c.want {
			t.Errorf("%s: %d threads, want %d", c.name, got, c.want)
		}
	}
}

func TestReadQuota(t *testing.T) {
	const (
		unified = "25 1 0:22 / /proc rw - proc proc rw\n30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
		legacy  = "31 25 0:27 /docker/a /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n" +
			"32 25 0:28 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
	)
	for _, c := range []struct {
		name, mounts, groups string
		files                map[string]string
		want                 quota
	}{
		{name: "not Linux"},
		{"no limit", unified, "0::/job\n", map[string]string{"job/cpu.max": "max 100000\n"}, quota{}},
		{"a container", unified, "0::/\n", map[string]string{"cpu.max": "50000 100000\n"}, quota{0.5, "sys/fs/cgroup"}},
		{
			"a tighter parent", unified, "0::/job/step/task\n",
			map[string]string{"job/cpu.max": "300000 100000\n", "job/step/cpu.max": "max 100000\n", "job/step/task/cpu.max": "400000 100000\n"},
			quota{3, "sys/fs/cgroup/job"},
		},
		{
			"version 1", legacy, "3:cpuset:/other\n2:cpu,cpuacct:/docker/a\n0::/\n",
			map[string]string{"cpu,cpuacct/cpu.cfs_quota_us": "150000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
			quota{1.5, "sys/fs/cgroup/cpu,cpuacct"},
		},
		{
			"version 1 with no limit", legacy, "2:cpu,cpuacct:/docker/a\n",
			map[string]string{"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, quota{},
		},
	} {
		root := fstest.MapFS{"proc/self/mountinfo": {Data: []byte(c.mounts)}, "proc/self/cgroup": {Data: []byte(c.groups)}}
		for name, text := range c.files {
			root["sys/fs/cgroup/"+name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := readQuota(root); got != c.want {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}
