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
	for _, kind := range []struct {
		name string
		body func(transform)
	}{{"winogradInput", transform.input}, {"winogradOutput", transform.output}, {"winogradOutputGrad", transform.outputGrad}} {
		g.routine(kind.name, "", "t tileArgs", func() {
			image, planes, bytes := g.Argument("t.image"), g.Argument("t.planes"), g.Argument("t.pixel")
			t := transform{right: g.Argument("t.right"), down: g.Argument("t.down"), apart: g.Argument("t.plane")}
			t.twoRight = g.Locate(address{Base: t.right, Index: t.right})
			g.repeat(g.Argument("t.count"), 1, func() {
				g.sweep(bytes, 32/g.width, func(w window) {
					t.window, t.pixel, t.plane = w, g.Locate(w.in(image)), g.Locate(w.in(planes))
					kind.body(t)
				})
				g.AdvanceByArgument(image, "t.step")
				g.AdvanceByArgument(planes, "t.pitch")
			})
		})
	}
}

// pair reads two neighbouring pixels.
func (t transform) pair(first simd.Word) []bundle {
	return []bundle{t.Hold(t.readAt(address{Base: first})), t.Hold(t.readAt(address{Base: first, Index: t.right}))}
}

// nextRow reads two or four pixels.
func (t transform) nextRow(pixels int) []bundle {
	row := t.pair(t.pixel)
	if pixels == 4 {
		row = append(row, t.pair(t.Locate(address{Base: t.pixel, Index: t.twoRight}))...)
	}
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
	first, second, third := t.nextRow(4), t.nextRow(4), t.nextRow(4)
	put(t.combineRows(simd.Sub, first, third))
	put(t.combineRows(simd.Add, second, third))
	put(t.combineRows(simd.Sub, third, second))
	put(t.combineRows(simd.Sub, t.nextRow(4), second))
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

	biases := t.Argument("t.bias")
	t.unlessZero(biases, func() {
		bias := t.Hold(t.read(biases))
		for _, v := range y {
			t.AddTo(v, bias)
		}
	})
	t.unlessZero(t.Argument("t.relu"), func() {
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

func (t transform) outputGrad() {
	put := func(x []bundle) {
		t.put(x[0])
		t.put(t.add(x[0], x[1]))
		t.put(t.sub(x[0], x[1]))
		t.put(x[1])
	}
	upper, lower := t.nextRow(2), t.nextRow(2)
	put(upper)
	put(t.combineRows(simd.Add, upper, lower))
	put(t.combineRows(simd.Sub, upper, lower))
	put(lower)
}
