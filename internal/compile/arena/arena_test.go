package arena

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/program"
)

func TestLiveBuffersNeverOverlapAndSpaceIsReused(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 200 {
		var p program.Program
		var made []program.Operand
		for range 60 {
			n := 16 * (1 + random.IntN(40))
			in := &program.Instr{Out: []program.Operand{program.Contiguous(&program.Buffer{Len: n}, 0, n)}}
			for range min(len(made), 2) {
				in.In = append(in.In, made[len(made)-1-random.IntN(min(len(made), 8))])
			}
			p, made = append(p, in), append(made, in.Out[0])
		}
		offsets, size := Place(p)
		lives := Lives(p)
		for a, aLife := range lives {
			for b, bLife := range lives {
				together := a != b && aLife.First <= bLife.Last && bLife.First <= aLife.Last
				if together && offsets[a] < offsets[b]+b.Bytes() && offsets[b] < offsets[a]+a.Bytes() || offsets[a]+a.Bytes() > size {
					t.Fatalf("buffers alive at %v and %v lie at %d and %d of %d", aLife, bLife, offsets[a], offsets[b], size)
				}
			}
		}
		if peak := slices.Max(Profile(p)); size < peak || size > 2*peak {
			t.Fatalf("an arena of %d bytes for a peak of %d", size, peak)
		}
	}
}

func TestAMapOverwritesOnlyAnInputThatItReadsLastAndAlike(t *testing.T) {
	matrix := func() program.Operand { return program.Contiguous(&program.Buffer{Len: 64}, 0, 8, 8) }
	for name, c := range map[string]struct {
		shares bool
		build  func(x, y program.Operand) program.Program
	}{
		"alike": {true, func(x, y program.Operand) program.Program { return program.Program{program.Copy(y, x)} }},
		"transposed": {false, func(x, y program.Operand) program.Program {
			return program.Program{program.Copy(y, x.Select([]int{1, 0}))}
		}},
		"read again": {false, func(x, y program.Operand) program.Program {
			return program.Program{program.Copy(y, x), program.Copy(matrix(), x)}
		}},
		"read in two ways": {false, func(x, y program.Operand) program.Program {
			in := program.Copy(y, x)
			in.Load(x.Select([]int{1, 0}))
			return program.Program{in}
		}},
		"a product": {false, func(x, y program.Operand) program.Program {
			return program.Program{{Op: program.MatMul, In: []program.Operand{x, x}, Out: []program.Operand{y}}}
		}},
	} {
		x, y, z := matrix(), matrix(), matrix()
		p := slices.Concat(program.Program{program.Fill(x, 1)}, c.build(x, y), program.Program{program.Fill(z, 1), program.Copy(z, y)})
		offsets, _ := Place(p)
		if (Profile(p)[1] == x.Buffer.Bytes()) != c.shares {
			t.Errorf("%s: the profile is %v", name, Profile(p))
		}
		if (offsets[x.Buffer] == offsets[y.Buffer]) != c.shares || offsets[z.Buffer] == offsets[y.Buffer] {
			t.Errorf("%s: the buffers lie at %d, %d and %d", name, offsets[x.Buffer], offsets[y.Buffer], offsets[z.Buffer])
		}
	}
}
