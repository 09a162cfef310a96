package huggingface

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2/maybe"
)

// markerName marks a folder as an export, which a later one may replace.
const markerName = "ddptrain.json"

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
	if err != nil || slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return entry.Name() == markerName }) {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == configName || strings.HasPrefix(name, "model") && strings.Contains(name, ".safetensors") || f.companions[name] != nil {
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
	if err := write(markerName, about); err != nil {
		return err
	}
	for name, content := range f.companions {
		if err := write(name, content); err != nil {
			return err
		}
	}
	return write(configName, append(config, '\n'))
}
