#include "textflag.h"

// func stringMove(dst, src unsafe.Pointer, n int)
TEXT ·stringMove(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	REP; MOVSB
	RET
