package routines

import "github.com/lockstep/lockstep/internal/kernels/asmgen/simd"

// transform is the work on some channels of one tile of spatial.Tiles. Only the
// image has a tail, since planes are padded to whole vectors.
type transform struct {
	window
	// pixel moves down the tile's first column, and plane through the planes.
	pixel, plane                 simd.Word
	right, twoRight, down, apart simd.Word
}

func (g *gen) winograd() {
	g.tilesRoutine("TileInput", transform.input)
	g.tilesRoutine("TileOutput", transform.output)
	g.lineRoutine("LineInput", line.input)
	g.lineRoutine("LineOutputGrad", line.outputGrad)
}

func (g *gen) tilesRoutine(name string, body func(transform)) {
	g.routine("winograd"+name, name, "t Tiles", func() {
		image, planes, bytes := g.Argument("t.Image"), g.Argument("t.Planes"), g.length("t.Channels")
		t := transform{right: g.Argument("t.Right"), down: g.Argument("t.Down"), apart: g.Argument("t.Plane")}
		t.twoRight = g.Locate(address{Base: t.right, Index: t.right})
		g.repeat(g.Argument("t.Count"), 1, func() {
			g.sweep(bytes, max(32/g.width, 1), func(w window) {
				t.window, t.pixel, t.plane = w, g.Locate(w.in(image)), g.Locate(w.in(planes))
				body(t)
			})
			g.AdvanceByArgument(image, "t.Step")
			g.AdvanceByArgument(planes, "t.Pitch")
		})
	})
}

// pair reads two neighbouring pixels.
func (t transform) pair(first simd.Word) []bundle {
	return []bundle{t.Hold(t.readAt(address{Base: first})), t.Hold(t.readAt(address{Base: first, Index: t.right}))}
}

func (t transform) nextRow() []bundle {
	row := append(t.pair(t.pixel), t.pair(t.Locate(address{Base: t.pixel, Index: t.twoRight}))...)
	t.AdvanceBy(t.pixel, t.down)
	return row
}

// put writes the next plane, and take reads it.

func (t transform) put(v bundle) {
	t.Write(address{Base: t.plane}, v)
	t.AdvanceBy(t.plane, t.apart)
}

func (t transform) take() bundle {
	v := t.Hold(t.Read(address{Base: t.plane}, t.vectors))
	t.AdvanceBy(t.plane, t.apart)
	return v
}

func (t transform) combineRows(op simd.Op, a, b []bundle) (row []bundle) {
	for col := range a {
		row = append(row, t.Apply(op, a[col], b[col]))
	}
	return row
}

func (t transform) input() {
	put := func(x []bundle) {
		t.put(t.sub(x[0], x[2]))
		t.put(t.add(x[1], x[2]))
		t.put(t.sub(x[2], x[1]))
		t.put(t.sub(x[3], x[1]))
	}
	first, second, third := t.nextRow(), t.nextRow(), t.nextRow()
	put(t.combineRows(simd.Sub, first, third))
	put(t.combineRows(simd.Add, second, third))
	put(t.combineRows(simd.Sub, third, second))
	put(t.combineRows(simd.Sub, t.nextRow(), second))
}

func (t transform) output() {
	fold := func(m [4]bundle) (bundle, bundle) {
		return t.add(t.add(m[0], m[1]), m[2]), t.add(t.sub(m[1], m[2]), m[3])
	}
	var left, right, y [4]bundle
	for row := range 4 {
		left[row], right[row] = fold([4]bundle{t.take(), t.take(), t.take(), t.take()})
	}
	y[0], y[2] = fold(left)
	y[1], y[3] = fold(right)

	biases := t.Argument("t.Bias")
	t.unlessZero(biases, func() {
		bias := t.Hold(t.read(biases))
		for _, v := range y {
			t.AddTo(v, bias)
		}
	})
	t.unlessZero(t.Argument("t.ReLU"), func() {
		for _, v := range y {
			t.Set(v, t.relu(v))
		}
	})
	lower := t.Locate(address{Base: t.pixel, Index: t.down})
	t.writeAt(address{Base: lower, Index: t.right}, y[3])
	t.writeAt(address{Base: lower}, y[2])
	t.writeAt(address{Base: t.pixel, Index: t.right}, y[1])
	t.writeAt(address{Base: t.pixel}, y[0])
}
