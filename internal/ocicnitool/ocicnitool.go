// Package ocicnitool is the command that drives the ocicni library by hand.
package ocicnitool

import (
	"fmt"
	"os"
)

// Name is the name that the program is started under for this job.
const Name = "ocicnitool"

// Main runs the command with the arguments after its name, and returns the exit code.
func Main([]string) int {
	fmt.Fprintln(os.Stderr, "Usage: ocicnitool [-networks a,b] add|status|del POD_NAMESPACE POD_NAME POD_ID NETNS")
	return 2
}
