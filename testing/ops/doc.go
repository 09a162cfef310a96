// Package ops tests, through the public API, that a machine gives the right
// numbers for every op and idiom of Gorgonia. Values are compared with naive
// loops, and gradients with those loops' finite differences.
package ops
