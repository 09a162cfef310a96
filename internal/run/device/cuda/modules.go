//go:build gpu && linux && cgo

package cuda

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/google/renameio/v2"
	"golang.org/x/sync/errgroup"
	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// modules compiles each distinct source once.
type modules struct {
	compiler  native.Library
	arch      int
	bySource  map[string]*module
	unloaded  []*module
	compiling *errgroup.Group
}

type module struct {
	name     string
	cubin    []byte
	handle   cu.Module
	function cu.Function
}

func newModules(compiler native.Library, arch int) modules {
	compiling := new(errgroup.Group)
	compiling.SetLimit(runtime.NumCPU())
	return modules{compiler: compiler, arch: arch, bySource: make(map[string]*module), compiling: compiling}
}

// request starts to compile a kernel, which can be launched after load.
func (ms *modules) request(kernel *codegen.Kernel, label string) *module {
	if m, ok := ms.bySource[kernel.Source]; ok {
		return m
	}
	m := &module{name: kernel.Name}
	ms.bySource[kernel.Source] = m
	ms.unloaded = append(ms.unloaded, m)
	ms.compiling.Go(func() (err error) {
		m.cubin, err = ms.compile(codegen.Unit(kernel.Source))
		if err != nil {
			return fmt.Errorf("%s: %w", label, err)
		}
		return nil
	})
	return m
}

func (ms *modules) load() error {
	if len(ms.unloaded) == 0 {
		return nil
	}
	err := ms.compiling.Wait()
	for _, m := range ms.unloaded {
		if err == nil {
			m.handle, err = cu.LoadData(string(m.cubin))
		}
		if err == nil {
			m.function, err = m.handle.Function(m.name)
		}
		m.cubin = nil
	}
	ms.unloaded = nil
	return err
}

func (ms *modules) close() error {
	if len(ms.unloaded) > 0 {
		_ = ms.compiling.Wait() // these were never launched
	}
	var errs []error
	for _, m := range ms.bySource {
		if m.handle != (cu.Module{}) {
			errs = append(errs, m.handle.Unload())
		}
	}
	return errors.Join(errs...)
}

// compile goes through the user's cache folder, where it can. A file there
// starts with its checksum, since the driver trusts whatever it is given.
func (ms *modules) compile(unit string) ([]byte, error) {
	folder, err := os.UserCacheDir()
	if err != nil {
		return native.Compile(unit, ms.arch)
	}
	key := sha256.Sum256(fmt.Appendln(nil, ms.compiler.Major, ms.compiler.Minor, native.CompileOptions(ms.arch), unit))
	path := filepath.Join(folder, "lockstep", "cuda", fmt.Sprintf("%x", key))
	if stored, err := os.ReadFile(path); err == nil && len(stored) > sha256.Size && bytes.Equal(stored, seal(stored[sha256.Size:])) {
		return stored[sha256.Size:], nil
	}
	cubin, err := native.Compile(unit, ms.arch)
	if err == nil && os.MkdirAll(filepath.Dir(path), 0o700) == nil {
		_ = renameio.WriteFile(path, seal(cubin), 0o600) // a full or read-only disk costs only time
	}
	return cubin, err
}

func seal(cubin []byte) []byte {
	sum := sha256.Sum256(cubin)
	return append(sum[:], cubin...)
}
