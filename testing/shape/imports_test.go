package shape

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	root   = "../.."
	module = "github.com/lockstep/lockstep/"
)

// sources parses the root module's files other than tests, under every build
// tag, by package folder.
func sources(t *testing.T) (*token.FileSet, map[string][]*ast.File) {
	t.Helper()
	files, packages := token.NewFileSet(), map[string][]*ast.File{}
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && slices.Contains([]string{"examples", "asmgen", "testdata", ".git"}, entry.Name()) {
			return filepath.SkipDir
		}
		if !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		folder := strings.TrimPrefix(filepath.ToSlash(filepath.Dir(path)), root+"/")
		packages[folder] = append(packages[folder], file)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files, packages
}

// layers lists packages from the bottom up. A package, with those below its
// folder, may import only itself and what is listed before it.
var layers = []string{
	"buckets", "internal/prim", "internal/program", "internal/ir", "internal/kernels", "internal/comm", "internal/compile",
	"internal/run", "allreduce", "internal/comm/handle",
	// Only from here on may a package import Gorgonia.
	"internal/front/inspect", "split", "internal/front", "internal/engine", "ddp",
	// From here on the library is used as any program uses it.
	"internal/app", "cmd", "bench", "internal/testing", "testing",
}

func layerOf(folder string) int {
	for ; folder != "."; folder = filepath.ToSlash(filepath.Dir(folder)) {
		if layer := slices.Index(layers, folder); layer >= 0 {
			return layer
		}
	}
	return -1
}

func TestImportsRunOneWay(t *testing.T) {
	_, packages := sources(t)
	for folder, files := range packages {
		layer := layerOf(folder)
		if layer < 0 {
			t.Errorf("%s has no place among the layers", folder)
		}
		for _, file := range files {
			for _, spec := range file.Imports {
				path, _ := strconv.Unquote(spec.Path.Value)
				if why := forbidden(folder, layer, path); why != "" {
					t.Errorf("%s imports %s: %s", folder, path, why)
				}
			}
		}
	}
}

func forbidden(folder string, layer int, path string) string {
	own, isOwn := strings.CutPrefix(path, module)
	knowsGorgonia := layer >= layerOf("internal/front/inspect")
	isTrainer := layer > layerOf("ddp") && layer < layerOf("cmd")
	switch {
	case isOwn && layerOf(own) > layer:
		return "that is a later layer"
	case isOwn && isTrainer && strings.HasPrefix(own, "internal/") && layerOf(own) < layerOf("ddp"):
		return "the trainer uses only the public API"
	case (path == "gorgonia.org/gorgonia" || path == "gorgonia.org/tensor") && !knowsGorgonia:
		return "the compiler and the devices know nothing of Gorgonia"
	case path == "reflect" && knowsGorgonia && layer <= layerOf("ddp") && folder != "internal/front/inspect":
		return "only internal/front/inspect reflects on Gorgonia"
	}
	return ""
}
