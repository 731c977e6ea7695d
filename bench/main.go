// Bench measures Cleat and its peers, each on throw-away hosts of its own, and
// prints the figures as Markdown. It needs root. Run it through
// scripts/bench.sh, which finds the peers.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// part is a section of the report. installed is the directory of Cleat's plugins,
// and t is closed before the next part begins.
type part struct {
	name    string
	measure func(t *nettest.Program, opts options, installed string) (markdown string, err error)
}

var parts = []part{
	{"plugins", measurePlugins},
	{"load", measureLoad},
	{"throughput", measureThroughput},
	{"scale", measureScale},
	{"multus", measureMultus},
	{"calico-ipam", measureCalicoIPAM},
	{"policy", measurePolicy},
	{"dns", measureDNS},
	{"bgp", measureBGP},
	{"flows", measureFlows},
	{"status", measureStatus},
	{"runtimes", measureRuntimes},
}

func main() {
	if len(os.Args) == 2 && os.Args[1] == relayArgument {
		runRelay()
		return
	}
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
	if _, err := os.Stat(opts.cleat); err != nil {
		return fmt.Errorf("find Cleat (make build makes it): %w", err)
	}
	start, err := readCPUTime()
	if err != nil {
		return err
	}
	for _, p := range opts.parts {
		markdown, err := p.run(opts)
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
		fmt.Printf("%s\n\n", markdown)
	}
	end, err := readCPUTime()
	if err != nil {
		return err
	}
	fmt.Println(machine(opts, end.stolenSince(start)))
	return nil
}

func (p part) run(opts options) (string, error) {
	t := new(nettest.Program)
	defer t.Close()
	installed := t.TempDir()
	if out, err := exec.Command(opts.cleat, "install", "--agent=false", "--bin-dir", installed).CombinedOutput(); err != nil {
		return "", fmt.Errorf("install %s: %w: %s", opts.cleat, err, out)
	}
	return p.measure(t, opts, installed)
}

// measurePlugins times ADD and DEL.
func measurePlugins(t *nettest.Program, opts options, installed string) (string, error) {
	program, err := os.Stat(opts.cleat)
	if err != nil {
		return "", err
	}
	results, err := measure(bootAll(t, opts, installed), opts.sizes, opts.rounds)
	if err == nil && opts.svg != "" {
		err = os.WriteFile(opts.svg, []byte(growthChart(results, opts.sizes)), 0o644)
	}
	if err != nil {
		return "", err
	}
	return report(opts, results, program.Size()), nil
}
