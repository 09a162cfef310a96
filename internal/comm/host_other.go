//go:build !linux

package comm

import (
	"math/big"
	"os"
)

func identifyHost() (machine, host string) {
	name, _ := os.Hostname()
	return name, name
}

func allowedCores() *big.Int { return everyCore() }
