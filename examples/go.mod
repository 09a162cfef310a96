module example.com/lockstep-examples

go 1.26.0

require github.com/lockstep/lockstep v0.0.0

replace github.com/lockstep/lockstep => ../
