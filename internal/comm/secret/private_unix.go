//go:build unix

package secret

import (
	"fmt"
	"os"
	"syscall"
)

// checkPrivate refuses a secret that another user has chosen, or can read.
func checkPrivate(file *os.File) error {
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		return fmt.Errorf("%s belongs to another user; delete it", file.Name())
	case info.Mode().Perm()&0o077 != 0:
		return fmt.Errorf("%s is open to other users; run chmod go= on it", file.Name())
	}
	return nil
}
