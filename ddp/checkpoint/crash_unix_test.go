//go:build unix

package checkpoint_test

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

const saverVariable = "LOCKSTEP_TEST_SAVER"

var large = spec{width: 50_000, sgd: true}

// saveForever fills the weights with the number of the save, so that a file
// which mixes two saves shows.
func saveForever(t *testing.T, path string) {
	r := large.start(t)
	for count := 1; ; count++ {
		for _, p := range r.params {
			values := p.Value().Data().([]float32)
			copy(values, slices.Repeat([]float32{float32(count)}, len(values)))
		}
		ok(t, checkpoint.Save(path, r.Run, map[string]string{"count": strconv.Itoa(count)}))
		_, err := fmt.Println("saved") // fails once the test is gone
		ok(t, err)
	}
}

func TestKillDuringSaveLeavesAGoodCheckpoint(t *testing.T) {
	if path := os.Getenv(saverVariable); path != "" {
		saveForever(t, path)
	}
	path, r, random := tempPath(t), large.start(t), rand.New(rand.NewPCG(1, 2))
	dir := filepath.Dir(path)
	for kills, midway := 0, 0; midway < 3; kills++ {
		if kills == 100 {
			t.Fatal("too few kills came during a save")
		}
		saver := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		saver.Env = append(os.Environ(), saverVariable+"="+path)
		output, err := saver.StdoutPipe()
		ok(t, err)
		ok(t, saver.Start())
		if line, _ := bufio.NewReader(output).ReadString('\n'); line != "saved\n" {
			t.Fatalf("the saver said %q", line)
		}
		// This save must not take the other's unfinished file for a stale one.
		r.save(filepath.Join(dir, "beside"))
		time.Sleep(time.Duration(random.Int64N(int64(10 * time.Millisecond))))
		ok(t, saver.Process.Kill())
		wantError(t, saver.Wait(), "killed")

		if len(filesIn(t, dir)) > 2 {
			midway++
		}
		metadata, err := checkpoint.Load(dir, r.Run)
		ok(t, err)
		if weights := slices.Compact(r.weights()); len(weights) != 1 || fmt.Sprint(weights[0]) != metadata["count"] {
			t.Fatalf("save %s holds the weights %v", metadata["count"], weights[:min(len(weights), 5)])
		}
	}
	r.save(path)
	if left := filesIn(t, dir); len(left) != 2 {
		t.Errorf("after another save the directory holds %v", left)
	}
}

// A limit on file size fails a write halfway, as a full disk does.
func TestFailedWriteKeepsTheLastCheckpoint(t *testing.T) {
	dir := ddptest.TempDir(t)
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		path, r := filepath.Join(dir, "run.safetensors"), large.start(t)
		r.save(path)
		want := r.weights()

		var limit unix.Rlimit
		ok(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
		ok(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 700_000, Max: limit.Max}))
		r.params[0].Value().Data().([]float32)[0]++
		wantError(t, checkpoint.Save(path, r.Run, nil), "rank 0", "file too large", path)
		ok(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))

		ok(t, r.load(dir))
		wantClose(t, zoo.Floats(r.params[0].Value()), want[:150_000], 0)
		if left := filesIn(t, dir); len(left) != 1 {
			t.Errorf("the failed save left %v", left)
		}
	})
}
