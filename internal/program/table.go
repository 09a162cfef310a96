package program

// TableStage says what a Table instruction does.
//
// A table is a matrix whose rows are looked up, so that few of them have a
// gradient in any step. Those are kept packed, in the order that they were first
// touched. Every Table instruction begins its outputs with that state, whose
// parts are numbered below, and Rows.Width is the length of a row.
type TableStage uint8

// The parts of a packed gradient. All start as zeros.
const (
	// PackedSums has the gradient of row PackedRows[i] as its own row i.
	PackedSums = iota
	// PackedRows, of Int64, lists the rows. After TableFinish a
	// negative entry follows the last, unless all rows are listed.
	PackedRows
	// PackedPlaces, of Int32, has 1 more than each row's place in the list, or 0.
	PackedPlaces
	// PackedSizes, of Int64, is the numbers from SizeRows on.
	PackedSizes
	PackedParts
)

// The elements of PackedSizes.
const (
	// SizeRows is the length of the list.
	SizeRows = iota
	// SizeLists and SizeSums are the lengths of the all-gather of the lists and of
	// the all-reduce of PackedSums. They may be somewhat more than is needed.
	SizeLists
	SizeSums
	SizeCount
)

// The stages, in the order of a step. "The next output" follows the packed state.
const (
	// TableReset empties the list, unless the step accumulates. If there is a next
	// output, a dense gradient, it clears the listed rows there too; or if the
	// step has inherited that, it does as TableCollect.
	TableReset TableStage = iota
	// TableAdd is ScatterAdd of In[0] at the rows In[1], into the packed gradient.
	TableAdd
	// TableCollect packs, in place of what was listed, each row of the dense
	// gradient In[0] that is not all zeros.
	TableCollect
	// TableScale multiplies the gradient by the scalar In[0].
	TableScale
	// TableLargest sets the next output to the largest magnitude, or NaN if there is one.
	TableLargest
	// TableCount sets the next output, an Int64, to the length of the list.
	TableCount
	// TableList takes every rank's count as In[0]. It writes the rows of the rank
	// numbered Group to its part of the next output, of Int32, and sets SizeLists.
	// A part is a list, or a bit for each row of the table if some rank's list is longer than that.
	TableList
	// TableUnite takes the counts and the gathered lists as In[0] and In[1]. It
	// lists every rank's rows, in an order that all ranks share, and sets SizeSums.
	TableUnite
	// TableFinish ends the list. If there is a next output, a dense gradient, it
	// copies the listed rows there.
	TableFinish
	// TableNorms sets the next output as BlockNorms would from the dense gradient.
	TableNorms
)

func (s TableStage) String() string {
	return [...]string{"reset", "add", "collect", "scale", "largest", "count", "list", "unite", "finish", "norms"}[s]
}
