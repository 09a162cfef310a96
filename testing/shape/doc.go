// Package shape tests the tree itself: which way imports run, what is public,
// and that the manual's links lead somewhere.
package shape
