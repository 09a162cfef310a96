package allreduce

import "github.com/lockstep/lockstep/internal/comm/fault"

// Error is how a group fails. Find it with [errors.As]. It has two fields:
//
//	Rank  int    // the rank at fault, which need not be the one that reports it
//	Cause error  // one of the variables below, which errors.Is also finds
type Error = fault.Error

var (
	// ErrPeerLost means that a rank died, exited or closed its group before a collective that needs it.
	ErrPeerLost = fault.ErrPeerLost
	// ErrPeerTimeout means that a rank sent no heartbeat for the peer timeout: it is stopped, or cut off.
	ErrPeerTimeout = fault.ErrPeerTimeout
	// ErrCollectiveTimeout means that a rank is alive, but has kept the others waiting in a collective for the collective timeout.
	ErrCollectiveTimeout = fault.ErrCollectiveTimeout
	// ErrCorrupted means that encrypted data was altered on its way between two ranks.
	ErrCorrupted = fault.ErrCorrupted
	// ErrMismatch means that ranks called different collectives or were set up differently.
	ErrMismatch = fault.ErrMismatch
	// ErrAborted means that a rank gave up, for instance because its context ended.
	// On that rank, the error also wraps the reason.
	ErrAborted = fault.ErrAborted
	// ErrJoinTimeout means that a rank had not arrived or connected by the join timeout.
	ErrJoinTimeout = fault.ErrJoinTimeout
	// ErrDuplicateRank means that two processes claimed one rank.
	ErrDuplicateRank = fault.ErrDuplicateRank
	// ErrRefused means that this rank has the wrong secret, or reached another job.
	ErrRefused = fault.ErrRefused
	// ErrListen means that a rank could not listen, usually because MASTER_PORT is taken.
	ErrListen = fault.ErrListen
	// ErrClosed means that this rank has closed the group.
	ErrClosed = fault.ErrClosed
)
