// Package routines describes the assembly of the packages vec and spatial, once
// for all instruction sets.
package routines

import (
	"fmt"
	"go/token"
	"go/types"
	"math"
	"strings"

	"github.com/mmcloughlin/avo/gotypes"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

type (
	bundle  = simd.Bundle
	address = simd.Address
)

// Glue is the Go code that goes with one architecture's routines.
type Glue struct{ Declarations, Installers strings.Builder }

// gen writes the routines of one instruction set and element size.
type gen struct {
	simd.Machine
	width int // of a vector, in bytes
	size  int // of an element
	// reproducible asks for products with x86's bits, which costs time on Arm.
	reproducible bool

	glue   *Glue
	suffix string
	labels int
}

// Vec writes the routines of package vec.
func Vec(m simd.Machine, glue *Glue) {
	traits := m.Traits()
	for _, size := range []int{4, 8} {
		g := &gen{Machine: m, width: traits.Width, size: size, glue: glue}
		g.installer(traits.Name, func() {
			g.maps(append(g.exactOps(), g.productOps()...))
			g.rowReductions()
			g.updates()
			g.sumInOrder()
			g.softmaxGrad()
			if size == 4 {
				g.transcendentals()
				g.softmax()
			}
			if size == 4 && traits.WideLanes {
				g.uniform()
			}
			// Wider vectors would not speed these up, so AVX-512 shares AVX2's.
			if g.width <= 32 {
				g.transpose()
				g.prefetch()
				if size == 4 {
					g.halves()
				}
			}
		})
		if g.width < orderedVectorBytes {
			g.reproducible = true
			g.installer("Reproducible"+traits.Name, func() {
				g.orderedSums()
				if traits.FlushesEarly {
					g.maps(g.productOps())
				}
			})
		}
	}
}

// Spatial writes the routines of package spatial.
func Spatial(m simd.Machine, glue *Glue) {
	traits := m.Traits()
	for _, size := range []int{4, 8} {
		g := &gen{Machine: m, width: traits.Width, size: size, glue: glue, suffix: fmt.Sprint("Float", 8*size)}
		// Poolings are bound by memory, so AVX-512 shares AVX2's.
		if g.width <= 32 {
			g.poolings()
		}
		g.installer(traits.Name, g.winograd)
	}
}

// installer writes the method of the package's Set that puts some routines in their fields.
func (g *gen) installer(name string, routines func()) {
	g.suffix = fmt.Sprint(name, "Float", 8*g.size)
	fmt.Fprintf(&g.glue.Installers, "func (s *Set) use%s() {\n", g.suffix)
	routines()
	g.glue.Installers.WriteString("}\n\n")
}

// routine writes one function. It becomes the given field of the Set, if any.
func (g *gen) routine(name, field, parameters string, body func()) {
	name += g.suffix
	signature, err := gotypes.ParseSignatureInPackage(structs, "func("+parameters+")")
	if err != nil {
		panic(fmt.Sprintf("%s: %v", name, err))
	}
	fmt.Fprintf(&g.glue.Declarations, "//go:noescape\nfunc %s(%s)\n\n", name, parameters)
	if field != "" {
		fmt.Fprintf(&g.glue.Installers, "s.%s = %s\n", field, name)
	}
	g.labels = 0
	g.Function(name, signature, g.size, body)
}

// structs mirrors the types that routines take. go vet checks the layouts.
var structs = func() *types.Package {
	pkg := types.NewPackage("kernels", "kernels")
	pkg.Scope().Insert(types.NewPkgName(token.NoPos, pkg, "unsafe", types.Unsafe))
	for name, fields := range map[string]string{
		"Tile":     "At unsafe.Pointer; Step int",
		"factors":  "Decay, Shrink, Rate, First, Keep, Second, Unbias, Epsilon float64",
		"poolArgs": "image, imageGrad, pooled unsafe.Pointer; taps *int; tapCount, count, step, pixel int; area float64",
		"Lines":    "From, To [6]unsafe.Pointer; Channels, Count, FromStep, ToStep, Rows, FromDown, ToDown int",
		"Tiles":    "Image unsafe.Pointer; Step, Right, Down int; Planes unsafe.Pointer; Pitch, Plane, Count, Channels int; Bias unsafe.Pointer; ReLU bool",
	} {
		layout, err := types.Eval(token.NewFileSet(), pkg, token.NoPos, "struct{"+fields+"}")
		if err != nil {
			panic(err)
		}
		pkg.Scope().Insert(types.NewNamed(types.NewTypeName(token.NoPos, pkg, name, nil), layout.Type, nil).Obj())
	}
	return pkg
}()

func (g *gen) constant(x float64) bundle {
	if g.size == 4 {
		bits := uint64(math.Float32bits(float32(x)))
		return g.Repeat(bits<<32 | bits)
	}
	return g.Repeat(math.Float64bits(x))
}
