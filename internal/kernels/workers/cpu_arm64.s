#include "textflag.h"

// func flushDenormals() (former uint32)
TEXT ·flushDenormals(SB), NOSPLIT, $0-4
	MRS  FPCR, R0
	MOVW R0, former+0(FP)
	ORR  $(1<<24), R0
	MSR  R0, FPCR
	RET

// func setFloatMode(mode uint32)
TEXT ·setFloatMode(SB), NOSPLIT, $0-4
	MOVWU mode+0(FP), R0
	MSR   R0, FPCR
	RET

// func pause()
// YIELD does nothing on a core with one thread, but this takes some tens of cycles.
TEXT ·pause(SB), NOSPLIT, $0-0
	ISB $15
	RET
