package engine

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/rs/zerolog"
)

// dumpVariable names a folder in which each rank adds to a file of its own all
// that the compiler makes: the IR after each pass, and the program after each stage.
const dumpVariable = "DDP_DUMP"

// dumper returns the compiler's Dump, which is nil unless the variable is set.
func dumper(rank int, logger zerolog.Logger) (func(title string, text fmt.Stringer), error) {
	folder := os.Getenv(dumpVariable)
	if folder == "" {
		return nil, nil
	}
	add := func(text string) error {
		file, err := os.OpenFile(filepath.Join(folder, fmt.Sprintf("rank%d.txt", rank)), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
		if err != nil {
			return err
		}
		_, err = file.WriteString(text)
		return errors.Join(err, file.Close())
	}
	if err := cmp.Or(os.MkdirAll(folder, 0o777), add("")); err != nil {
		return nil, fmt.Errorf("%s must name a folder that can be written: %w", dumpVariable, err)
	}
	return func(title string, text fmt.Stringer) {
		if err := add(fmt.Sprintf("== %s ==\n%v\n", title, text)); err != nil {
			logger.Warn().Err(err).Msg("the compiler's dump is incomplete")
		}
	}, nil
}
