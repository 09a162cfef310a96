//go:build gpu && linux && cgo

// Package native opens NVIDIA's libraries at run time and binds what
// gorgonia.org/cu does not: NVRTC, cuBLAS, NCCL and pinned memory. Whatever
// imports cu must import this package too, and use cu only once Driver has
// succeeded: see forward.c.
package native

/*
// libcuda.a here is an empty archive, which answers cu's -lcuda.
#cgo LDFLAGS: -L${SRCDIR} -Wl,--as-needed -ldl
#cgo CFLAGS: -I/usr/local/cuda/include -I/opt/cuda/include
#include <dlfcn.h>
#include <stdlib.h>
#include "forward.h"

// dlerror is per thread, so it is read in the same call.
static void *open_library(const char *path, char *reason, size_t size) {
  void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) __builtin_snprintf(reason, size, "%s", dlerror());
  return handle;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"gorgonia.org/cu"
)

// Library is one that has been opened.
type Library struct {
	// Path is a bare file name if the system's loader found it.
	Path         string
	Major, Minor int
}

func (l Library) String() string { return fmt.Sprintf("%d.%d (%s)", l.Major, l.Minor, l.Path) }

// wanted describes a library to look for.
type wanted struct {
	title  string
	files  []string // best first
	advice string
	// companions are patterns of files, beside it, that it opens by name alone.
	companions []string
	slots      *C.slot
}

// open finds the library and points the forwarders at its functions.
func (w wanted) open(folders []string) (path string, err error) {
	var refusals []string
	for _, path := range w.candidates(folders) {
		if folder := filepath.Dir(path); folder != "." {
			for _, companion := range matches(folder, w.companions...) {
				_, _ = dlopen(companion) // the library reports it if it matters
			}
		}
		handle, err := dlopen(path)
		if err == nil {
			return path, w.bind(handle, path)
		}
		if !strings.HasPrefix(err.Error(), path+": cannot open") {
			refusals = append(refusals, "; "+err.Error())
		}
	}
	places := strings.Join(slices.Concat([]string{"LD_LIBRARY_PATH", "the system's folders"}, folders), ", ")
	return "", fmt.Errorf("%s not found: looked for %s in %s%s; %s",
		w.title, strings.Join(w.files, " or "), places, strings.Join(refusals, ""), w.advice)
}

// candidates lists the names that the system's loader is asked for, then the
// files in other folders.
func (w wanted) candidates(folders []string) []string {
	paths := slices.Clone(w.files)
	for _, folder := range folders {
		for _, file := range w.files {
			paths = append(paths, filepath.Join(folder, file))
		}
	}
	return paths
}

func (w wanted) bind(handle unsafe.Pointer, path string) error {
	for s := w.slots; s.name != nil; s = (*C.slot)(unsafe.Add(unsafe.Pointer(s), C.sizeof_slot)) {
		function := C.dlsym(handle, s.name)
		if function == nil {
			return fmt.Errorf("%s at %s is too old: it lacks %s; %s", w.title, path, C.GoString(s.name), w.advice)
		}
		*s.target = function
	}
	return nil
}

func dlopen(path string) (unsafe.Pointer, error) {
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	var reason [1024]C.char
	handle := C.open_library(name, &reason[0], C.size_t(len(reason)))
	if handle == nil {
		return nil, errors.New(C.GoString(&reason[0]))
	}
	return handle, nil
}

// toolkitFolders lists where toolkits, conda and pip keep NVIDIA's libraries.
func toolkitFolders() []string {
	prefixes := []string{os.Getenv("CUDA_HOME"), os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX")}
	if python, err := exec.LookPath("python3"); err == nil {
		prefixes = append(prefixes, filepath.Dir(filepath.Dir(python)))
	}
	if home, err := os.UserHomeDir(); err == nil {
		prefixes = append(prefixes, filepath.Join(home, ".local"))
	}
	var folders []string
	for _, prefix := range append(prefixes, "/usr/local/cuda", "/opt/cuda", "/usr/local") {
		if !filepath.IsAbs(prefix) {
			continue
		}
		for _, folder := range matches(prefix, "lib/python3*/*-packages/nvidia/*/lib", "lib64", "lib") {
			if !slices.Contains(folders, folder) {
				folders = append(folders, folder)
			}
		}
	}
	return folders
}

func matches(folder string, patterns ...string) []string {
	var paths []string
	for _, pattern := range patterns {
		found, _ := filepath.Glob(filepath.Join(folder, pattern)) // a malformed folder holds nothing
		paths = append(paths, found...)
	}
	return paths
}

// oldestOfCUDA13 is the first compute capability that CUDA 13 still supports.
const oldestOfCUDA13 = 75

// whyCUDA12 says why CUDA 13's libraries would not work here, if they would not.
func whyCUDA12() string {
	driver, err := Driver()
	if err != nil {
		return ""
	}
	if driver.Major == 12 {
		return "the driver does not run CUDA 13"
	}
	count, _ := cu.NumDevices() // a driver with none does not start
	for ordinal := range count {
		if _, arch, err := Describe(ordinal); err == nil && arch < oldestOfCUDA13 {
			return fmt.Sprintf("CUDA 13 has dropped sm_%d, which GPU %d is", arch, ordinal)
		}
	}
	return ""
}

// versioned names a toolkit library for each CUDA release that would work here.
func versioned(name string) []string {
	if whyCUDA12() != "" {
		return []string{name + ".so.12"}
	}
	return []string{name + ".so.13", name + ".so.12"}
}

func toolkitAdvice(conda, pip string) string {
	const format = "install the %s, conda's %s or pip's %s, or add its folder to LD_LIBRARY_PATH"
	if why := whyCUDA12(); why != "" {
		return why + ", so " + fmt.Sprintf(format, "CUDA 12 toolkit", conda+"=12", pip+"-cu12")
	}
	return fmt.Sprintf(format, "CUDA toolkit", conda, pip)
}
