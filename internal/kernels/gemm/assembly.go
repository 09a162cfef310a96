//go:build amd64 || arm64

package gemm

// These are bound by memory, so each architecture has one of each.

//go:noescape
func listEntries(args *listing)

//go:noescape
func copyPanels(args *panelCopy)

//go:noescape
func transposeF32(args *transposition)

//go:noescape
func transposeF64(args *transposition)
