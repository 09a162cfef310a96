//go:build !unix

package secret

import "os"

// checkPrivate trusts the access list that the file inherits from the user's profile.
func checkPrivate(*os.File) error { return nil }
