package comm

import "github.com/lockstep/lockstep/internal/comm/route"

// cachedSchedules is how many different calls a step may make and still allocate nothing.
const cachedSchedules = 512

// scheduleCache keeps the schedules of recent calls, in two generations.
type scheduleCache struct {
	topology      *route.Topology
	rank          int
	recent, older map[route.Call]*route.Schedule
}

func (c *scheduleCache) get(call route.Call) *route.Schedule {
	schedule := c.recent[call]
	if schedule != nil {
		return schedule
	}
	schedule = c.older[call]
	if schedule == nil {
		schedule = c.topology.Schedule(c.rank, call)
	}
	if c.recent == nil || len(c.recent) == cachedSchedules {
		c.older, c.recent = c.recent, map[route.Call]*route.Schedule{}
	}
	c.recent[call] = schedule
	return schedule
}
