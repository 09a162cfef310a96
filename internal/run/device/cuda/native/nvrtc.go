//go:build gpu && linux && cgo

package native

/*
#include <stdlib.h>
#include "api.h"
#include "forward.h"
*/
import "C"

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

// NVRTC opens the run-time compiler, once.
var NVRTC = sync.OnceValues(func() (Library, error) {
	path, err := wanted{
		title: "NVRTC", files: versioned("libnvrtc"), companions: []string{"libnvrtc-builtins.so.*"}, slots: C.nvrtc_slots(),
		advice: toolkitAdvice("cuda-nvrtc", "nvidia-cuda-nvrtc"),
	}.open(toolkitFolders())
	if err != nil {
		return Library{}, err
	}
	var major, minor C.int
	err = nvrtcError(C.nvrtcVersion(&major, &minor))
	return Library{Path: path, Major: int(major), Minor: int(minor)}, err
})

// CheckArch returns an error unless NVRTC compiles for the compute capability.
func CheckArch(arch int) error {
	library, err := NVRTC()
	if err != nil {
		return err
	}
	var count C.int
	if err := nvrtcError(C.nvrtcGetNumSupportedArchs(&count)); err != nil {
		return err
	}
	archs := make([]C.int, max(count, 1))
	if err := nvrtcError(C.nvrtcGetSupportedArchs(&archs[0])); err != nil || slices.Contains(archs, C.int(arch)) {
		return err
	}
	if oldest := int(slices.Min(archs)); arch < oldest {
		return fmt.Errorf("NVRTC %s has dropped GPUs before sm_%d, and this one is sm_%d: put an older NVRTC first in LD_LIBRARY_PATH, or train on the CPU", library, oldest, arch)
	}
	return fmt.Errorf("NVRTC %s is older than this GPU, which is sm_%d: upgrade it", library, arch)
}

// CompileOptions returns the flags that Compile passes. Without fused
// multiply-add, an expression rounds alike in whichever kernel it lands; the
// kernels wait for memory, not arithmetic.
func CompileOptions(arch int) []string {
	return []string{fmt.Sprint("--gpu-architecture=sm_", arch), "--fmad=false"}
}

// Compile turns CUDA C into machine code for a compute capability. It is safe
// to call from several goroutines, once NVRTC has succeeded.
func Compile(source string, arch int) (cubin []byte, err error) {
	var texts []*C.char
	for _, text := range append([]string{source}, CompileOptions(arch)...) {
		texts = append(texts, C.CString(text))
		defer C.free(unsafe.Pointer(texts[len(texts)-1]))
	}
	var program C.uintptr_t
	if err := nvrtcError(C.nvrtcCreateProgram(&program, texts[0], nil, 0, nil, nil)); err != nil {
		return nil, err
	}
	defer C.nvrtcDestroyProgram(&program)

	var size C.size_t
	if err := nvrtcError(C.nvrtcCompileProgram(program, C.int(len(texts)-1), &texts[1])); err != nil {
		C.nvrtcGetProgramLogSize(program, &size)
		log := make([]C.char, size+1)
		C.nvrtcGetProgramLog(program, &log[0])
		return nil, fmt.Errorf("%w for sm_%d: %s", err, arch, strings.TrimSpace(C.GoString(&log[0])))
	}
	if err := nvrtcError(C.nvrtcGetCUBINSize(program, &size)); err != nil {
		return nil, err
	}
	cubin = make([]byte, size)
	return cubin, nvrtcError(C.nvrtcGetCUBIN(program, (*C.char)(unsafe.Pointer(unsafe.SliceData(cubin)))))
}

func nvrtcError(result C.int) error {
	if result == C.NVRTC_SUCCESS {
		return nil
	}
	return fmt.Errorf("NVRTC: %s", C.GoString(C.nvrtcGetErrorString(result)))
}
