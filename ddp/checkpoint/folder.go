package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The names that Hugging Face's libraries give a model's weights.
const (
	modelFile   = "model" + extension
	indexSuffix = extension + ".index.json"
)

// openWeights opens a file, an index of shards, or the weights in a directory.
func openWeights(path string) (string, []*storedFile, error) {
	if isDir(path) {
		inside, err := weightsIn(path)
		if err != nil {
			return "", nil, err
		}
		path = inside
	}
	if strings.HasSuffix(path, indexSuffix) {
		files, err := openShards(path)
		return path, files, err
	}
	return openCheckpoint(path)
}

// weightsIn prefers a checkpoint, and then looks where transformers does.
func weightsIn(dir string) (string, error) {
	path, none := latest(dir)
	if !errors.Is(none, fs.ErrNotExist) {
		return path, none
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	ending := func(suffixes ...string) (names []string) {
		for _, entry := range entries {
			name := entry.Name()
			if !entry.IsDir() && !strings.HasPrefix(name, ".") && slices.ContainsFunc(suffixes, func(s string) bool { return strings.HasSuffix(name, s) }) {
				names = append(names, name)
			}
		}
		return names
	}
	files, indexes, pickles := ending(extension), ending(indexSuffix), ending(".bin", ".pt", ".pth")
	switch {
	case slices.Contains(files, modelFile):
		return filepath.Join(dir, modelFile), nil
	case slices.Contains(indexes, "model"+indexSuffix):
		return filepath.Join(dir, "model"+indexSuffix), nil
	case len(indexes) == 1:
		return filepath.Join(dir, indexes[0]), nil
	case len(files) > 0 && strings.Contains(files[0], "-of-"):
		return "", fmt.Errorf("%s holds shards such as %s, but not their index, model%s", dir, files[0], indexSuffix)
	case len(files) == 1:
		return filepath.Join(dir, files[0]), nil
	case len(files) > 1:
		return "", fmt.Errorf("%s holds several files of weights, %q; name one", dir, files)
	case len(pickles) > 0:
		return "", fmt.Errorf("%s has no safetensors file; if %s holds the weights, save them again as safetensors: %w", dir, pickles[0], fs.ErrNotExist)
	}
	return "", fmt.Errorf("%s holds no checkpoint and no %s: %w", dir, modelFile, fs.ErrNotExist)
}

// openShards opens the files that an index names, and checks it against them.
func openShards(index string) (files []*storedFile, err error) {
	shardOf, err := readIndex(index)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			closeAll(files)
			files = nil
		}
	}()
	found := map[string]bool{}
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(shardOf))) {
		if !filepath.IsLocal(shard) {
			return files, fmt.Errorf("%s names the shard %q, which is outside its directory", index, shard)
		}
		file, err := open(filepath.Join(filepath.Dir(index), shard))
		if err != nil {
			// Not wrapped: a model with a shard missing must not pass for no model.
			return files, fmt.Errorf("%s names a shard that cannot be read: %s", index, err.Error())
		}
		files = append(files, file)
		for _, name := range file.names() {
			if found[name] {
				return files, fmt.Errorf("%s: the tensor %q is in two shards, which cannot be from one model", index, name)
			}
			found[name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(shardOf)) {
		if !found[name] {
			return files, fmt.Errorf("%s puts the tensor %q in %s, which does not have it", index, name, shardOf[name])
		}
	}
	return files, nil
}

// readIndex returns the shard of each tensor.
func readIndex(path string) (map[string]string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > 4*maxHeaderBytes {
		return nil, fmt.Errorf("%s is not an index of shards: it is too large, or not a regular file", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if bytes.IndexByte(text, 0) >= 0 {
		return nil, fmt.Errorf("%s is not UTF-8 text; if it is UTF-16, save it as UTF-8", path)
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &index); err != nil {
		return nil, fmt.Errorf("%s is not an index of shards: %w", path, err)
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%s is not an index of shards: it has no weight_map", path)
	}
	return index.WeightMap, nil
}
