package checkpoint

import "os"

// Windows neither removes nor renames an open file, so being open is the lock.

func hold(*os.File) bool { return true }

func removeUnlessHeld(path string) { os.Remove(path) }

func renameAndClose(file *os.File, path string) error {
	if err := file.Close(); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// syncDir does nothing, since Windows cannot sync a directory.
func syncDir(string) error { return nil }
