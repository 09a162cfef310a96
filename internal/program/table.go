package program

// TableStage says what a Table instruction does.
type TableStage uint8
