package huggingface

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2/maybe"
)

// MarkerName marks a folder as an export, which a later one may replace.
const MarkerName = "ddptrain.json"

// CheckExport refuses a folder in which an export would overwrite a model that
// is not an earlier export.
func (f *Folder) CheckExport(path string) error {
	own, err := os.Stat(f.Path)
	if err != nil {
		return err
	}
	if other, err := os.Stat(path); err == nil && os.SameFile(own, other) {
		return fmt.Errorf("%s is the model to start from, and would be overwritten: give another --export folder", path)
	}
	entries, err := os.ReadDir(path)
	if err != nil || slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return entry.Name() == MarkerName }) {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == configName || strings.HasPrefix(name, "model") && strings.Contains(name, ".safetensors") || tokenizerFile.MatchString(name) || f.companions[name] != nil {
			return fmt.Errorf("%s holds a %s that ddptrain did not export, and it would be overwritten: give another --export folder", path, name)
		}
	}
	return nil
}

// Export writes all but the weights, whose type it names. about goes in the marker.
func (f *Folder) Export(path, dtype string, about []byte) error {
	var settings map[string]json.RawMessage
	if err := json.Unmarshal(f.config, &settings); err != nil {
		return err
	}
	// Version 5 of transformers renamed the setting.
	settings["dtype"], settings["torch_dtype"] = []byte(strconv.Quote(dtype)), []byte(strconv.Quote(dtype))
	config, err := json.MarshalIndent(settings, "", "  ")
	if err != nil {
		return err
	}
	write := func(name string, content []byte) error {
		return maybe.WriteFile(filepath.Join(path, name), content, 0o666)
	}
	// An earlier export of another model may have left files that would count.
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); tokenizerFile.MatchString(name) && f.companions[name] == nil {
			if err := os.Remove(filepath.Join(path, name)); err != nil {
				return err
			}
		}
	}
	for name, content := range f.companions {
		if err := write(name, content); err != nil {
			return err
		}
	}
	return errors.Join(write(configName, append(config, '\n')), write(MarkerName, about))
}
