package gemm

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// dense is a row-major matrix of small whole numbers, whose products are exact.
type dense struct {
	dtype      prim.DType
	rows, cols int
	memory     []byte
}

func newDense(random *rand.Rand, dtype prim.DType, rows, cols int) dense {
	d := dense{dtype, rows, cols, prim.Bytes(make([]float64, rows*cols))}
	for i := range rows * cols {
		dtype.Set(d.memory, i, float64(random.IntN(17)-8))
	}
	return d
}

func (d dense) get(row, col int) float64 { return d.dtype.Get(d.memory, row*d.cols+col) }

func (d dense) matrix() Matrix {
	return Matrix{unsafe.Pointer(&d.memory[0]), d.cols * d.dtype.Size(), d.dtype.Size()}
}

func eachEngine(t *testing.T, test func(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand)) {
	levels := isa.Available()
	if testing.Short() {
		levels = levels[len(levels)-1:]
	}
	for _, level := range levels {
		for _, dtype := range []prim.DType{prim.Float32, prim.Float64} {
			t.Run(fmt.Sprint(level, "-", dtype), func(t *testing.T) { test(t, For(level, dtype), dtype, rand.New(rand.NewPCG(1, 2))) })
		}
	}
}

// Every size of tile has its own code, so each is run with every part of the
// epilogue, with whole and partial vectors, and through shuffled tables.
func TestEveryTile(t *testing.T) {
	eachEngine(t, func(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand) {
		for vectors := 1; vectors <= e.tileVectors; vectors++ {
			for height := 1; height <= e.tileHeight(vectors); height++ {
				for options := range 16 {
					cols := vectors*e.lanes - options/8*(1+random.IntN(e.lanes-1))
					checkTile(t, e, dtype, random, height, cols, options)
				}
			}
		}
	})
}

// A transposed left operand has rows one element apart, which a kernel may load together.
func TestEveryTileOfATransposedOperand(t *testing.T) {
	eachEngine(t, func(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand) {
		const depth = 2*unrolledSteps + 3
		for cols := e.lanes; cols <= e.tileVectors*e.lanes; cols += e.lanes {
			for rows := 1; rows <= e.tileHeight(cols/e.lanes); rows++ {
				a, b, c := newDense(random, dtype, depth, rows), newDense(random, dtype, depth, cols), newDense(random, dtype, rows, cols)
				stride := a.matrix().Row
				left := Left{a.matrix().At, Offsets(make([]int, rows), e.size), Offsets(make([]int, depth), stride), stride}
				e.Apply(Output{At: c.matrix().At, Row: c.matrix().Row}, left, e.InPlace(b.matrix(), cols), Once, nil)
				for i := range rows * cols {
					want := 0.0
					for k := range depth {
						want += a.get(k, i/cols) * b.get(k, i%cols)
					}
					if got := c.get(i/cols, i%cols); got != want {
						t.Fatalf("%d×%d: (%d, %d) is %g, want %g", rows, cols, i/cols, i%cols, got, want)
					}
				}
			}
		}
	})
}

func checkTile(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand, rows, cols, options int) {
	depth := 1 + random.IntN(19)
	a, b := newDense(random, dtype, rows, depth), newDense(random, dtype, depth, cols)
	bias, c := newDense(random, dtype, 1, cols), newDense(random, dtype, rows+1, cols+1)
	old := c
	old.memory = slices.Clone(c.memory)

	rowOrder, stepOrder := random.Perm(rows), random.Perm(depth)
	if random.IntN(2) == 0 {
		slices.Sort(stepOrder)
	}
	left := Left{At: a.matrix().At}
	for _, row := range rowOrder {
		left.Rows = append(left.Rows, row*a.matrix().Row)
	}
	for _, step := range stepOrder {
		left.Steps = append(left.Steps, step*e.size)
	}
	if slices.IsSorted(stepOrder) {
		left.Stride = e.size
	}
	out := Output{At: c.matrix().At, Row: c.matrix().Row, Add: options&1 != 0, ReLU: options&2 != 0}
	if options&4 != 0 {
		out.Bias = bias.matrix().At
	}
	right := e.Panels(prim.Bytes(make([]float64, e.PanelBytes(depth, cols))), depth, cols)
	e.Pack(right, b.matrix(), depth)
	e.Apply(out, left, right, Once, &Queue{e.Region(b.matrix(), depth, cols)})

	for i := range c.rows {
		for j := range c.cols {
			want := old.get(i, j)
			if i < rows && j < cols {
				if !out.Add {
					want = 0
				}
				for k, step := range stepOrder {
					want += a.get(rowOrder[i], step) * b.get(k, j)
				}
				if out.Bias != nil {
					want += bias.get(0, j)
				}
				if out.ReLU {
					want = prim.ReLU.Eval(want, 0)
				}
			}
			if got := c.get(i, j); math.Float64bits(got) != math.Float64bits(want) {
				t.Fatalf("%d×%d×%d with options %04b: (%d, %d) is %g, want %g", rows, depth, cols, options, i, j, got, want)
			}
		}
	}
}

func TestPackBothLayouts(t *testing.T) {
	eachEngine(t, func(t *testing.T, e *Engine, dtype prim.DType, random *rand.Rand) {
		for cols := 1; cols <= 2*e.tileVectors*e.lanes+1; cols++ {
			depth := 1 + random.IntN(10)
			plain, transposed := newDense(random, dtype, depth, cols), newDense(random, dtype, cols, depth)
			for _, src := range []Matrix{plain.matrix(), transposed.matrix().Transposed()} {
				size := e.PanelBytes(depth, cols)
				memory := prim.Bytes(make([]float64, size))
				panels := e.Panels(memory, depth, cols)
				e.Pack(panels, src, depth)
				for i := range depth * cols {
					k, col := i/cols, i%cols
					got := dtype.Get(memory[col/panels.width*panels.next+k*panels.step:], col%panels.width)
					if want := dtype.Get(unsafe.Slice((*byte)(src.From(k, col).At), e.size), 0); got != want {
						t.Fatalf("%d×%d at strides %d, %d: (%d, %d) is %g, want %g", depth, cols, src.Row, src.Col, k, col, got, want)
					}
				}
				for _, b := range memory[size:] {
					if b != 0 {
						t.Fatalf("%d×%d: packing wrote past its memory", depth, cols)
					}
				}
			}
		}
	})
}

func TestTilesCoverTheRows(t *testing.T) {
	for height := 2; height <= 8; height += 2 {
		for rows := 1; rows < 50; rows++ {
			covered := 0
			for _, r := range cutRows(rows, height) {
				covered += r.size * r.count
				if r.count > 0 && (r.size > height || r.size < min(rows, height/2)) {
					t.Errorf("%d rows get a tile of %d, where the highest is %d", rows, r.size, height)
				}
			}
			if covered != rows {
				t.Errorf("tiles of %d cover %d of %d rows", height, covered, rows)
			}
		}
	}
}
