#include "textflag.h"

// func flushDenormals() (former uint32)
TEXT ·flushDenormals(SB), NOSPLIT, $8-4
	STMXCSR mode-8(SP)
	MOVL    mode-8(SP), AX
	MOVL    AX, former+0(FP)
	ORL     $0x8040, AX
	MOVL    AX, mode-8(SP)
	LDMXCSR mode-8(SP)
	RET

// func setFloatMode(mode uint32)
TEXT ·setFloatMode(SB), NOSPLIT, $0-4
	LDMXCSR mode+0(FP)
	RET

// func pause()
TEXT ·pause(SB), NOSPLIT, $0-0
	PAUSE
	RET
