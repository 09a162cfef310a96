package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// flags defines flags that check their own values, so that a bad one is a
// usage error before any rank starts.
type flags struct {
	command *cobra.Command
	*pflag.FlagSet
}

func flagsOf(command *cobra.Command) flags {
	command.Flags().SortFlags = false
	return flags{command, command.Flags()}
}

// value is a pflag.Value that stores what parse returns.
type value[T any] struct {
	target *T
	kind   string
	text   string
	parse  func(string) (T, error)
}

func (v *value[T]) String() string { return v.text }
func (v *value[T]) Type() string   { return v.kind }

func (v *value[T]) Set(text string) (err error) {
	*v.target, err = v.parse(text)
	v.text = text
	return err
}

// choice defines a flag of a few values. The first is the default, and is not
// offered if it is empty.
func (f flags) choice(target *string, name, usage string, choices ...string) {
	*target = choices[0]
	choices = slices.DeleteFunc(choices, func(choice string) bool { return choice == "" })
	list := strings.Join(choices, ", ")
	f.Var(&value[string]{target, "string", *target, func(text string) (string, error) {
		if !slices.Contains(choices, text) {
			return "", errors.New("use one of " + list)
		}
		return text, nil
	}}, name, usage+": "+list)
	_ = f.command.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)) // fails only for a missing flag
}

// count defines a flag of a whole number from least to most.
func (f flags) count(target *int, name string, initial, least, most int, usage string) {
	*target = initial
	f.Var(&value[int]{target, "N", strconv.Itoa(initial), func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("use a whole number from %d to %d", least, most)
		}
		return n, nil
	}}, name, usage)
}

// amount defines a flag of a finite number that is not negative.
func (f flags) amount(target *float64, name, usage string) {
	f.Var(&value[float64]{target, "X", "", func(text string) (float64, error) {
		x, err := strconv.ParseFloat(text, 64)
		if err != nil || !(x >= 0 && x <= math.MaxFloat32) {
			return 0, errors.New("use a number from 0 up, such as 0.001")
		}
		return x, nil
	}}, name, usage)
}

// size defines a flag of a number of bytes.
func (f flags) size(target *int64, name, usage string) {
	f.Var(&value[int64]{target, "SIZE", "", func(text string) (int64, error) {
		bytes, err := humanize.ParseBytes(text)
		if err != nil || bytes == 0 || bytes > math.MaxInt64 {
			return 0, errors.New("use a size above 0, such as 512KiB or 25MiB")
		}
		return int64(bytes), nil
	}}, name, usage)
}

// path defines a flag of a path, which may not be empty: an unset shell
// variable must not switch off checkpoints, or choose other data.
func (f flags) path(target *string, name, kind, usage string) {
	f.Var(&value[string]{target, kind, "", func(text string) (string, error) {
		if text == "" {
			return "", errors.New("give a path")
		}
		return text, nil
	}}, name, usage)
}
