package main

import (
	"encoding/json"
	"os"

	"github.com/google/renameio/v2/maybe"

	"github.com/lockstep/lockstep/internal/engine/writable"
)

func printJSON[T any](line T) error { return json.NewEncoder(os.Stdout).Encode(line) }

// writeFile replaces a file whole or not at all, where the system can.
func writeFile(path string, content []byte) error { return maybe.WriteFile(path, content, 0o666) }

// checkWritable checks the paths that are not empty.
func checkWritable(paths ...string) error {
	for _, path := range paths {
		if path == "" {
			continue
		}
		if err := writable.Check(path); err != nil {
			return err
		}
	}
	return nil
}
