package ddptest_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/testing/ddptest"
)

var scenario = flag.String("scenario", "", "what the ranks of TestScenario do")

// signIn leaves a file for each process that runs it, and checks the group.
func signIn(name string, world int) func(*testing.T, *allreduce.Group) {
	return func(t *testing.T, group *allreduce.Group) {
		if shared, err := allreduce.Default(); err != nil || shared != group || group.WorldSize() != world {
			t.Fatalf("a group of %d, and as the default %p, %v", group.WorldSize(), shared, err)
		}
		t.Cleanup(func() {
			if err := group.Barrier(context.Background()); err != nil {
				t.Error(err)
			}
		})
		if err := os.WriteFile(filepath.Join(ddptest.TempDir(t), fmt.Sprint(name, ".", group.Rank(), ".", os.Getpid())), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func expectSignatures(t *testing.T, name string, want int) {
	t.Helper()
	if ddptest.InRank() {
		return
	}
	entries, err := os.ReadDir(ddptest.TempDir(t))
	got := 0
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), name+".") {
			got++
		}
	}
	if err != nil || got != want {
		t.Errorf("%d processes ran the body %s, want %d (%v)", got, name, want, err)
	}
}

func TestSeveralCallsInOneTest(t *testing.T) {
	t.Chdir(t.TempDir())
	for n := 1; n <= 3; n++ {
		ddptest.Run(t, n, signIn(fmt.Sprint(n), n))
		expectSignatures(t, fmt.Sprint(n), n)
	}
}

func TestOddNames(t *testing.T) {
	ddptest.Run(t, 2, signIn("outer", 2))
	for _, name := range []string{"a", "a", "ab", "a/b", "", "x|y (z", `[*+?\ $^`, "naïve\n\x00", "/"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ddptest.Run(t, 2, signIn("inner", 2), ddptest.WithBackend(allreduce.TCP))
			expectSignatures(t, "inner", 2)
		})
	}
	expectSignatures(t, "outer", 2)
}

// TestScenario misbehaves on request, for TestReports.
func TestScenario(t *testing.T) {
	if *scenario == "" {
		t.Skip("TestReports runs this")
	}
	if *scenario == "stray" && ddptest.InRank() {
		return
	}
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		if *scenario == "skip" {
			t.Skip("not today")
		}
		if group.Rank() == 1 {
			map[string]func(){
				"log":   func() { t.Log("all is well") },
				"fatal": func() { t.Fatal("wrong gradient") },
				"panic": func() { panic("out of bounds") },
				"inner": func() { t.Run("bias", func(t *testing.T) { t.Error("too large") }) },
				"exit":  func() { os.Exit(0) },
			}[*scenario]()
		}
		if err := group.Barrier(t.Context()); err != nil {
			t.Fatal(err)
		}
	})
	t.Log("after Run")
}

func TestReports(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"log":   `rank 1 of 2 passed:\s+ddptest_test.go:\d+: all is well\s+ddptest_test.go:\d+: after Run\s+--- PASS`,
		"skip":  `rank 0 of 2 skipped:\s+ddptest_test.go:\d+: not today.*--- SKIP`,
		"fatal": `rank 0 of 2 failed:.*rank 1 has closed.*rank 1 of 2 failed \(the first cause\):\s+ddptest_test.go:\d+: wrong gradient\s+--- FAIL`,
		"panic": `rank 1 of 2 failed \(the first cause\):\s+panic: out of bounds.*--- FAIL`,
		"inner": `rank 1 of 2 failed.*too large\s+subtest bias failed\s+--- FAIL`,
		"exit":  `rank 1 of 2 did not get through the body.*--- FAIL`,
		"stray": `rank 0 of 2 did not get through the body.*--- FAIL`,
	} {
		t.Run(name, func(t *testing.T) {
			output, err := exec.Command(self, "-test.run=^TestScenario$", "-test.v", "-test.timeout=1m", "-scenario="+name).CombinedOutput()
			if !regexp.MustCompile("(?s)"+want).Match(output) || (err != nil) != strings.HasSuffix(want, "FAIL") {
				t.Errorf("got %v and:\n%s\nwant %s", err, output, want)
			}
		})
	}
}
