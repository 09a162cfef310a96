// Package training tests data-parallel training end to end, through the public
// API, with real processes as ranks.
package training
