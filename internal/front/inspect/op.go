package inspect

import (
	"fmt"
	"reflect"
	"strings"
	"sync"

	"gorgonia.org/gorgonia"
)

// The kinds that more than one package looks for. The kind of one of
// Gorgonia's ops is the name of its type.
const (
	KindInput          = ""
	KindForeign        = "foreign"
	KindScalarConstant = "constantScalar"
	KindTensorConstant = "constantTensor"
	KindSize           = "sizeOp"
	KindSlice          = "sliceOp"
	KindUnary          = "elemUnaryOp"
	KindBinary         = "elemBinOp"
	KindRandom         = "randomOp"
	KindDropout        = "dropoutOp"
	KindConcat         = "concatOp"
	KindSoftmax        = "softmaxOp"
	KindRead           = "readOp"
	KindSet            = "letOp"
)

// Kind classifies a node's op. Users' own ops are all KindForeign.
func Kind(n *gorgonia.Node) string {
	if n.Op() == nil {
		return KindInput
	}
	t := reflect.TypeOf(n.Op())
	kind, known := kinds.Load(t)
	if !known {
		kind, _ = kinds.LoadOrStore(t, kindOf(t))
	}
	return kind.(string)
}

// kinds maps the types of ops to their kinds, which every walk asks for.
var kinds sync.Map

func kindOf(t reflect.Type) string {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.PkgPath() != gorgoniaPath {
		return KindForeign
	}
	return t.Name()
}

// Fields reads the unexported attributes of one of Gorgonia's ops. A missing
// field reads as zero and is reported by Err.
type Fields struct {
	op  reflect.Value
	err error
}

// FieldsOf opens the node's op.
func FieldsOf(n *gorgonia.Node) *Fields {
	return &Fields{op: reflect.Indirect(reflect.ValueOf(n.Op()))}
}

// Err reports the first field that was missing or of an unexpected type.
func (f *Fields) Err() error { return f.err }

func (f *Fields) find(name string, fits func(reflect.Value) bool) (reflect.Value, bool) {
	field := f.op.FieldByName(name)
	if field.IsValid() && fits(field) {
		return field, true
	}
	if f.err == nil {
		f.err = fmt.Errorf("this Gorgonia's %s has no usable field %s; use gorgonia.org/gorgonia v0.9.18", f.op.Type().Name(), name)
	}
	return field, false
}

// Int reads a signed or unsigned integer.
func (f *Fields) Int(name string) int {
	field, ok := f.find(name, func(v reflect.Value) bool { return v.CanInt() || v.CanUint() })
	switch {
	case !ok:
		return 0
	case field.CanInt():
		return int(field.Int())
	}
	return int(field.Uint())
}

// Pair reads a vertical and a horizontal integer.
func (f *Fields) Pair(vertical, horizontal string) [2]int {
	return [2]int{f.Int(vertical), f.Int(horizontal)}
}

// Ints reads a slice of integers.
func (f *Fields) Ints(name string) []int {
	field, ok := f.find(name, func(v reflect.Value) bool {
		return v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Int
	})
	if !ok {
		return nil
	}
	ints := make([]int, field.Len())
	for i := range ints {
		ints[i] = int(field.Index(i).Int())
	}
	return ints
}

// Float reads a floating-point number.
func (f *Fields) Float(name string) float64 {
	if field, ok := f.find(name, reflect.Value.CanFloat); ok {
		return field.Float()
	}
	return 0
}

// Bool reads a flag.
func (f *Fields) Bool(name string) bool {
	field, ok := f.find(name, func(v reflect.Value) bool { return v.Kind() == reflect.Bool })
	return ok && field.Bool()
}

// Watch returns the address of a field of an op that is held by pointer, so
// that each step can see the user's changes to it. The result is only to be read.
func Watch[T any](f *Fields, name string) *T {
	field, ok := f.find(name, func(v reflect.Value) bool { return v.CanAddr() && v.Type() == reflect.TypeFor[T]() })
	if !ok {
		return new(T)
	}
	return (*T)(field.Addr().UnsafePointer())
}

// ReadTarget returns the variable that a Read statement fills.
func (f *Fields) ReadTarget() *gorgonia.Value {
	field, ok := f.find("into", func(v reflect.Value) bool { return v.Type() == reflect.TypeFor[*gorgonia.Value]() })
	if !ok {
		return nil
	}
	return (*gorgonia.Value)(field.UnsafePointer())
}

// Describe prints the named fields, which hold numbers, flags or lists of integers.
func (f *Fields) Describe(names []string) string {
	parts := make([]string, len(names))
	for i, name := range names {
		field, _ := f.find(name, reflect.Value.IsValid)
		parts[i] = fmt.Sprintf("%s: %v", name, field)
	}
	return strings.Join(parts, ", ")
}
