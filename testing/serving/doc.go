// Package serving tests ddp.Predictor and ddp.Generator through the public API.
package serving
