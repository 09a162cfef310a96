// Package arm tests jobs whose ranks have different instruction sets. Plain go test
// puts one rank on the portable path; the script run adds ranks on an emulated Arm.
package arm
