//go:build e2e

package api

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// shards is how many API servers run at once. The tests of one server run one at a time, and mostly wait.
const shards = 3

// runShards divides the tests among copies of this program, each with an API server of its own, and returns the exit status.
func runShards() (status int) {
	listing, err := exec.Command(os.Args[0], "-test.list=^Test").Output()
	if err != nil {
		fmt.Fprintln(os.Stderr, "list the tests:", err)
		return 1
	}
	var names [shards][]string
	for i, name := range strings.Fields(string(listing)) {
		names[i%shards] = append(names[i%shards], name)
	}
	var copies [shards]*exec.Cmd
	var outputs [shards]bytes.Buffer
	for i := range shards {
		copies[i] = exec.Command(os.Args[0], append([]string{"-test.run=^(" + strings.Join(names[i], "|") + ")$"}, os.Args[1:]...)...)
		copies[i].Stdout, copies[i].Stderr = &outputs[i], &outputs[i]
		// The kernel shares the CPU among sessions, and each node of the clusters that run beside these tests is one.
		copies[i].SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
		if err := copies[i].Start(); err != nil {
			fmt.Fprintln(os.Stderr, "start a shard:", err)
			return 1
		}
	}
	for i, shard := range copies {
		if err := shard.Wait(); err != nil {
			fmt.Fprintln(&outputs[i], "a shard failed:", err)
			status = 1
		}
		fmt.Print(&outputs[i])
	}
	return status
}
