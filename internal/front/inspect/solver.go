package inspect

import (
	"fmt"
	"reflect"

	"gorgonia.org/gorgonia"
)

// The kinds of Gorgonia's solvers, which are the names of their types.
const (
	SolverVanilla         = "VanillaSolver"
	SolverMomentum        = "Momentum"
	SolverAdam            = "AdamSolver"
	SolverAdamW           = "AdamW"
	SolverRMSProp         = "RMSPropSolver"
	SolverAdaGrad         = "AdaGradSolver"
	SolverBarzilaiBorwein = "BarzilaiBorweinSolver"
)

// Solver points at the unexported fields of one of Gorgonia's solvers. A field
// that its kind lacks points at a zero of its own.
type Solver struct {
	Kind                                  string
	Rate, Epsilon, Beta1, Beta2, Momentum *float64
	WeightDecay, L1, L2, Batch, Clip      *float64
	Steps                                 *int

	cache reflect.Value // a []*dualValue with an entry for each parameter, if the kind has one
}

// solverFields names the fields of each kind.
var solverFields = map[string]struct {
	rate, epsilon, beta1, beta2, momentum, decay, l1, l2, batch, steps, cache string
}{
	SolverVanilla:  {rate: "eta", l1: "l1reg", l2: "l2reg", batch: "batch"},
	SolverMomentum: {rate: "eta", momentum: "momentum", l1: "l1reg", l2: "l2reg", batch: "batch", cache: "cache"},
	SolverAdam: {
		rate: "eta", epsilon: "eps", beta1: "beta1", beta2: "beta2",
		l1: "l1reg", l2: "l2reg", batch: "batch", steps: "iter", cache: "cache",
	},
	// AdamW has two fields that look like an epsilon, and uses the Latin one.
	SolverAdamW:           {rate: "η", epsilon: "\u025b", beta1: "β1", beta2: "β2", decay: "λ", l1: "l1reg", l2: "l2reg", batch: "batch"},
	SolverRMSProp:         {rate: "eta", epsilon: "eps", beta2: "decay", l2: "l2reg", cache: "cache"},
	SolverAdaGrad:         {rate: "eta", epsilon: "eps", cache: "cache"},
	SolverBarzilaiBorwein: {rate: "eta", cache: "prevDV"},
}

// SolverOf opens one of Gorgonia's own solvers, and returns nil for any other.
func SolverOf(solver gorgonia.Solver) (*Solver, error) {
	pointer := reflect.ValueOf(solver)
	if pointer.Kind() != reflect.Pointer || pointer.IsNil() || pointer.Type().Elem().PkgPath() != gorgoniaPath {
		return nil, nil
	}
	kind := pointer.Type().Elem().Name()
	names, known := solverFields[kind]
	if !known {
		return nil, nil
	}
	f := &Fields{op: pointer.Elem()}
	number := func(name string) *float64 { return fieldPointer[float64](f, name) }
	s := &Solver{
		Kind: kind, Rate: number(names.rate), Epsilon: number(names.epsilon), Beta1: number(names.beta1), Beta2: number(names.beta2),
		Momentum: number(names.momentum), WeightDecay: number(names.decay), L1: number(names.l1), L2: number(names.l2),
		Batch: number(names.batch), Clip: number("clip"), Steps: fieldPointer[int](f, names.steps),
	}
	if names.cache != "" {
		cache, found := f.find(names.cache, isCache)
		if found {
			s.cache = reflect.NewAt(cache.Type(), cache.Addr().UnsafePointer()).Elem()
		}
	}
	if f.err != nil {
		return nil, fmt.Errorf("the solver cannot be read: %w", f.err)
	}
	return s, nil
}

func fieldPointer[T float64 | int](f *Fields, name string) *T {
	if name == "" {
		return new(T)
	}
	field, found := f.find(name, func(v reflect.Value) bool { return v.Type() == reflect.TypeFor[T]() })
	if !found {
		return new(T)
	}
	return (*T)(field.Addr().UnsafePointer())
}

// A dualValue's two values.
var dualFields = [2]string{"Value", "d"}

func isCache(v reflect.Value) bool {
	if v.Kind() != reflect.Slice || v.Type().Elem().Kind() != reflect.Pointer {
		return false
	}
	for _, name := range dualFields {
		field, found := v.Type().Elem().Elem().FieldByName(name)
		if !found || field.Type != reflect.TypeFor[gorgonia.Value]() {
			return false
		}
	}
	return true
}

func dualValues(entry reflect.Value) (first, second *gorgonia.Value) {
	at := func(name string) *gorgonia.Value {
		return (*gorgonia.Value)(entry.Elem().FieldByName(name).Addr().UnsafePointer())
	}
	return at(dualFields[0]), at(dualFields[1])
}

// Cache returns the two values that the solver keeps for each parameter, in the
// order of the list that it steps. It is nil before the first step, and an
// entry is empty until a step has reached it.
func (s *Solver) Cache() [][2]gorgonia.Value {
	if !s.cache.IsValid() || s.cache.IsNil() {
		return nil
	}
	entries := make([][2]gorgonia.Value, s.cache.Len())
	for i := range entries {
		if entry := s.cache.Index(i); !entry.IsNil() {
			first, second := dualValues(entry)
			entries[i] = [2]gorgonia.Value{*first, *second}
		}
	}
	return entries
}

// SetCache replaces what Cache returns.
func (s *Solver) SetCache(entries [][2]gorgonia.Value) {
	if !s.cache.IsValid() {
		return
	}
	if entries == nil {
		s.cache.SetZero()
		return
	}
	s.cache.Set(reflect.MakeSlice(s.cache.Type(), len(entries), len(entries)))
	for i, pair := range entries {
		if pair[0] != nil {
			s.cache.Index(i).Set(reflect.New(s.cache.Type().Elem().Elem()))
			first, second := dualValues(s.cache.Index(i))
			*first, *second = pair[0], pair[1]
		}
	}
}
