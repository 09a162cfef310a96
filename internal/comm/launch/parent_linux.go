package launch

import "syscall"

// dieWithParent covers the ranks themselves where the guard is missing or was killed too.
func dieWithParent(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGKILL }
