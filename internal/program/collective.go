package program

// CollectiveKind is the pattern of a collective.
type CollectiveKind uint8

// All are in place. For AllGather and ReduceScatter the vector's length is a
// multiple of the group's size, and rank r owns its r-th equal part.
const (
	AllReduce CollectiveKind = iota
	AllGather
	ReduceScatter
)

func (k CollectiveKind) String() string {
	return [...]string{"all-reduce", "all-gather", "reduce-scatter"}[k]
}

// Scope picks the ranks that take part in a collective.
type Scope uint8

// Replicas train on different batches; Partners share a batch and divide
// tensor-parallel weights among them. World is every rank. LocalRanks and
// LocalReplicas are the parts of World and Replicas that are on one host.
const (
	Replicas Scope = iota
	Partners
	World
	LocalRanks
	LocalReplicas
	ScopeCount
)

func (s Scope) String() string {
	return [...]string{"replicas", "partners", "world", "local ranks", "local replicas"}[s]
}

// Collective is shared by a Start instruction and its Wait.
type Collective struct {
	Kind  CollectiveKind
	Scope Scope
	// Mean divides a reduction's sum by the number of ranks.
	Mean bool
	// Limited gathers fill memory that is soon freed; a rate limiter bounds them.
	Limited bool
	// Expected is the usual number of elements, if the Start reads that number at run time.
	Expected int
	Name     string
}
