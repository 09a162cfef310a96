package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// SaveWeights writes a machine's weights and BatchNorm statistics alone, as a
// plain safetensors file that PyTorch and transformers read. If path is a
// directory, or ends in a separator, the file is model.safetensors there. It is
// as safe as Save, and refuses a value that is too large for WithType's type.
func SaveWeights(path string, machine *ddp.Machine, opts ...Option) error {
	return Run{Machine: machine}.saving("save weights", func(o *opened) error {
		exports, err := newMapping(opts).exports(o)
		if err := o.agree(err); err != nil {
			return err
		}
		if o.isRoot() && path != "" && (isDir(path) || os.IsPathSeparator(path[len(path)-1])) {
			path = filepath.Join(path, modelFile)
		}
		// Without this key, transformers does not know whose layout the tensors have.
		return o.write(path, exports, func() (map[string]string, error) { return map[string]string{"format": "pt"}, nil })
	})
}

func (m *mapping) exports(o *opened) (exports []export, err error) {
	if _, known := fileTypes[m.dtype]; !known && m.dtype != "" {
		return nil, fmt.Errorf("WithType: %q is none of Float16, BFloat16, Float32 and Float64", m.dtype)
	}
	taken := map[string]string{}
	for _, t := range o.tensors {
		name := m.nameOf(t)
		if name == "" {
			continue
		}
		if other, isTaken := taken[name]; isTaken {
			return nil, fmt.Errorf("%q and %q would both be saved as %q; give them different names, or map one to \"\" with WithNames", other, t.Name, name)
		}
		taken[name] = t.Name
		e, err := m.export(t)
		if err != nil {
			return nil, fmt.Errorf("the tensor %q, %v%v: %w", t.Name, storedTypes[t.DType], t.Shape, err)
		}
		for rank, own := range o.ofEachRank(t) {
			e.from, e.as.Name = own, ofRank(rank, name)
			exports = append(exports, e)
		}
	}
	if len(exports) == 0 {
		return nil, errors.New("WithNames skips every tensor, so nothing would be saved")
	}
	return exports, nil
}

// export says how to write a tensor, apart from its name.
func (m *mapping) export(t state.Tensor) (export, error) {
	e := export{as: t}
	transposes, edits := m.transpose(t.Name), m.edit != nil && t.DType.IsFloat()
	switch {
	case transposes && len(t.Shape) != 2:
		return e, errors.New("only a matrix can be transposed")
	case edits && t.DType != prim.Float32:
		return e, errors.New("WithEdit takes only float32")
	case transposes:
		e.as.Shape = []int{t.Shape[1], t.Shape[0]}
	}
	// A single element stays a vector, as the bias of a layer with one output is in PyTorch.
	if m.squeeze(t.Name) && len(t.Shape) > 0 {
		e.as.Shape = withoutOnes(e.as.Shape)
		if len(e.as.Shape) == 0 {
			e.as.Shape = []int{1}
		}
	}
	if m.dtype != "" && t.DType.IsFloat() {
		e.as.DType = fileTypes[m.dtype]
	}
	if !transposes && !edits {
		return e, nil
	}
	e.rework = func(whole []byte) ([]byte, error) {
		if edits {
			if err := m.edit(t.Name, prim.As[float32](whole)); err != nil {
				return nil, err
			}
		}
		if transposes {
			return transposed(whole, t.Shape[0], t.Shape[1]), nil
		}
		return whole, nil
	}
	return e, nil
}
