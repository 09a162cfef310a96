package shape

import (
	"os"
	"path"
	"testing"

	"golang.org/x/tools/go/packages"
)

// Checking types from source takes a fraction of a cold cross-build's time.
// testing/arm/run also builds for linux/arm64, which finds a function left without
// its assembly.
func TestTypeChecksOnOtherSystems(t *testing.T) {
	if os.Getenv("LOCKSTEP_LONG_TESTS") != "1" {
		t.Skip("reads every dependency's source; set LOCKSTEP_LONG_TESTS=1")
	}
	for _, target := range []string{"darwin/arm64", "windows/amd64"} {
		t.Run(target, func(t *testing.T) {
			env := append(os.Environ(), "GOOS="+path.Dir(target), "GOARCH="+path.Base(target), "GOWORK=off", "CGO_ENABLED=0")
			loaded, err := packages.Load(&packages.Config{Mode: packages.LoadAllSyntax, Dir: root, Env: env}, "./...")
			if err != nil || len(loaded) == 0 {
				t.Fatalf("loaded %d packages: %v", len(loaded), err)
			}
			for checked := range packages.Postorder(loaded) {
				for _, fault := range checked.Errors {
					t.Error(fault)
				}
			}
		})
	}
}
