package ddp_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// trainOnHosts trains two layers for three steps, and returns a digest of the weights.
// poison, if not zero, is put into the last step's batch.
func trainOnHosts(rank, width int, poison float32, opts ...ddp.Option) (string, error) {
	random := rand.New(rand.NewPCG(uint64(rank), 0))
	draw := func(rows, columns int) *tensor.Dense {
		values := make([]float32, rows*columns)
		for i := range values {
			values[i] = random.Float32() - 0.5
		}
		return tensor.New(tensor.WithShape(rows, columns), tensor.WithBacking(values))
	}
	g := gorgonia.NewGraph()
	matrix := func(name string, rows, columns int) *gorgonia.Node {
		return gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithName(name), gorgonia.WithShape(rows, columns), gorgonia.WithValue(draw(rows, columns)))
	}
	x, params := matrix("x", 4, 300), gorgonia.Nodes{matrix("first", 300, width), matrix("second", width, 3)}
	hidden := gorgonia.Must(gorgonia.Tanh(gorgonia.Must(gorgonia.Mul(x, params[0]))))
	loss := gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Square(gorgonia.Must(gorgonia.Mul(hidden, params[1]))))))
	if _, err := gorgonia.Grad(loss, params...); err != nil {
		return "", err
	}
	adam, err := optim.Adam(0.01)
	if err != nil {
		return "", err
	}
	vm, err := ddp.NewMachine(g, params, append(opts, ddp.WithOptimizer(adam))...)
	if err != nil {
		return "", err
	}
	defer vm.Close()
	for step := range 3 {
		batch := draw(4, 300)
		if step == 2 && poison != 0 {
			batch.Float32s()[0] = poison
		}
		if err := errors.Join(gorgonia.Let(x, batch), vm.RunAll()); err != nil {
			return "", err
		}
	}
	err = vm.SyncWeights()
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, params[0].Value().Data(), params[1].Value().Data()))), err
}

func TestEveryLayoutOfHostsGivesTheSameWeights(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "digest")
	for i, layout := range [][]int{{6}, {3, 3}, {2, 2, 2}, {1, 4, 1}, {1, 1, 1, 1, 1, 1}} {
		ddptest.Run(t, 6, func(t *testing.T, group *allreduce.Group) {
			for k, opts := range [][]ddp.Option{nil, {ddp.WithSharding(ddp.ShardParams)}} {
				digest, err := trainOnHosts(group.Rank(), 200, 0, opts...)
				if err != nil {
					t.Fatal(err)
				}
				if i+k+group.Rank() == 0 {
					err = os.WriteFile(path, []byte(digest), 0o600)
				}
				if err := errors.Join(err, group.Barrier(t.Context())); err != nil {
					t.Fatal(err)
				}
				if want, _ := os.ReadFile(path); digest != string(want) {
					t.Errorf("hosts of %v with %d options give %s, and one host %s", layout, len(opts), digest, want)
				}
			}
		}, ddptest.WithHosts(layout...))
	}
}

func TestFaultsOfTrainingAreNamedOnEveryHost(t *testing.T) {
	for name, c := range map[string]struct {
		width  int
		poison float32
		opts   []ddp.Option
		words  string
	}{
		"shapes":  {width: 201, words: "first"},
		"buckets": {width: 200, opts: []ddp.Option{ddp.WithBucketCap(1000)}, words: "bucket"},
		"NaN":     {width: 200, poison: float32(math.NaN()), words: `the gradient of "`},
	} {
		t.Run(name, func(t *testing.T) {
			ddptest.Run(t, 6, func(t *testing.T, group *allreduce.Group) {
				if group.Rank() != 3 {
					c.width, c.poison, c.opts = 200, 0, nil
				}
				_, err := trainOnHosts(group.Rank(), c.width, c.poison, c.opts...)
				if text := fmt.Sprint(err); !strings.Contains(text, "rank 3") || !strings.Contains(strings.ToLower(text), c.words) {
					t.Errorf("got %v, want rank 3 and %q", err, c.words)
				}
			}, ddptest.WithHosts(2, 2, 2))
		})
	}
}
