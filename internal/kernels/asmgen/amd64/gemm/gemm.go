// Package gemm writes the matrix kernels for AVX2 and AVX-512.
package gemm

import (
	"go/token"
	"go/types"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// Files maps the name of each file to what writes it.
var Files = map[string]func() ([]byte, error){
	"tile_avx2_amd64.s":   source(func(g *gen) { g.eachType(avx2, g.tiles) }),
	"tile_avx512_amd64.s": source(func(g *gen) { g.eachType(avx512, g.tiles) }),
	"sparse_amd64.s":      source(func(g *gen) { g.list(); g.sparse(avx2); g.sparse(avx512) }),
	"pack_amd64.s":        source(func(g *gen) { g.eachType(avx2, g.transpose); g.copyPanels() }),
}

func source(emit func(*gen)) func() ([]byte, error) {
	return func() ([]byte, error) {
		g := &gen{Context: build.NewContext()}
		emit(g)
		file, err := g.Result()
		if err != nil {
			return nil, err
		}
		file.Includes = append(file.Includes, "go_asm.h")
		if err := pass.Compile.Execute(file); err != nil {
			return nil, err
		}
		return printer.NewGoAsm(printer.Config{Name: "asmgen"}).Print(file)
	}
}

// argument holds the address of the one struct that every kernel takes.
var argument = reg.RDI

// function starts a kernel that takes a pointer to the named Go struct.
func (g *gen) function(name, structName string) {
	g.Function(name)
	g.Attributes(attr.NOSPLIT)
	named := types.NewNamed(types.NewTypeName(token.NoPos, nil, structName, nil), types.NewStruct(nil, nil), nil)
	params := types.NewTuple(types.NewParam(token.NoPos, nil, "args", types.NewPointer(named)))
	g.Signature(gotypes.NewSignature(nil, types.NewSignatureType(nil, nil, nil, params, nil, false)))
	g.Load(g.Param("args"), argument)
	g.structName, g.labels = structName, 0
}

// field addresses a field of the kernel's struct by its name in go_asm.h.
func (g *gen) field(name string) Mem {
	return Mem{Symbol: Symbol{Name: g.structName + "_" + name}, Base: argument}
}

// finish returns from a kernel.
func (g *gen) finish() {
	g.VZEROUPPER()
	g.RET()
}
