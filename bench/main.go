// Bench times ADD and DEL on Cleat and its peers, each on a throw-away host of
// its own, and prints the figures as Markdown. It needs root. Run it through
// scripts/bench.sh, which finds the peers.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/cleatnet/cleat/internal/nettest"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("bench: ")
	opts, err := parseOptions()
	if err == nil {
		err = run(opts)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(opts options) error {
	t := new(nettest.Program)
	defer t.Close()

	program, err := os.Stat(opts.cleat)
	if err != nil {
		return fmt.Errorf("find Cleat (make build makes it): %w", err)
	}
	installed := t.TempDir()
	if out, err := exec.Command(opts.cleat, "install", "--bin-dir", installed).CombinedOutput(); err != nil {
		return fmt.Errorf("install %s: %w: %s", opts.cleat, err, out)
	}

	var hosts []*host
	for _, s := range opts.stacks {
		binDir := installed
		if s.peer() {
			binDir = opts.peerDir(s.maker)
		}
		hosts = append(hosts, boot(t, s, binDir))
	}
	start, err := readCPUTime()
	if err != nil {
		return err
	}
	results, err := measure(hosts, opts.sizes, opts.rounds)
	if err != nil {
		return err
	}
	end, err := readCPUTime()
	if err != nil {
		return err
	}
	fmt.Printf("%s\n\n%s\n", report(opts, results, program.Size()), machine(opts, end.stolenSince(start)))
	return nil
}
