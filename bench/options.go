package main

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	// A Linux bridge has 1,023 ports.
	maxSize = 1000
	// Every pod of a run keeps its namespace and its own two host ports.
	maxPods = 10000
)

type options struct {
	cleat, reference, netavark string // absolute paths; netavark may be empty

	// svg is where to draw the growth curves, if anywhere.
	svg string

	parts  []part
	stacks []stack
	sizes  []int // ascending
	rounds int
}

func parseOptions() (options, error) {
	var o options
	flag.StringVar(&o.cleat, "cleat", "bin/cleat", "the `program` to install and measure")
	flag.StringVar(&o.reference, "reference", "/usr/lib/cni", "the `directory` of the reference plugins")
	flag.StringVar(&o.netavark, "netavark", "", "the `directory` of netavark; without it, that peer is left out")
	flag.IntVar(&o.rounds, "rounds", 40, "timed ADDs and DELs for each stack and size, and a third of the streams for each back end")
	sizes := flag.String("sizes", "1,100,250,1000", "`list` of how many pods stand on the host; only the nft driver goes past 250")
	flag.StringVar(&o.svg, "svg", "", "a `file` to draw the growth curves in")
	names := flag.String("stacks", strings.Join(stackNames(), ","), "`list` of stacks to run")
	only := flag.String("only", strings.Join(partNames(), ","), "`list` of the parts to run")
	flag.Parse()
	if flag.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}

	var err error
	if o.parts, err = parseParts(*only); err != nil {
		return o, err
	}
	if o.sizes, err = parseSizes(*sizes); err != nil {
		return o, err
	}
	if most := (maxPods-maxSize)/len(o.sizes) - untimedRounds; o.rounds < 1 || o.rounds > most {
		return o, fmt.Errorf("-rounds: %d is not between 1 and %d", o.rounds, most)
	}
	if o.stacks, err = parseStacks(*names, o.netavark != ""); err != nil {
		return o, err
	}
	// Entering a host's mount namespace resets the working directory.
	for _, path := range []*string{&o.cleat, &o.reference, &o.netavark, &o.svg} {
		if *path == "" {
			continue
		}
		if *path, err = filepath.Abs(*path); err != nil {
			return o, fmt.Errorf("resolve a path: %w", err)
		}
	}
	return o, nil
}

// cleatd is the agent's program, which is built beside cleat.
func (o options) cleatd() string { return filepath.Join(filepath.Dir(o.cleat), "cleatd") }

func partNames() (names []string) {
	for _, p := range parts {
		names = append(names, p.name)
	}
	return names
}

func parseParts(list string) ([]part, error) {
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.Contains(partNames(), name) {
			return nil, fmt.Errorf("-only: %q is not one of %s", name, strings.Join(partNames(), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(parts), func(p part) bool { return !slices.Contains(names, p.name) }), nil
}

func parseSizes(list string) ([]int, error) {
	var sizes []int
	for field := range strings.SplitSeq(list, ",") {
		size, err := strconv.Atoi(field)
		if err != nil || size < 0 || size > maxSize {
			return nil, fmt.Errorf("-sizes: %q is not a number between 0 and %d", field, maxSize)
		}
		sizes = append(sizes, size)
	}
	slices.Sort(sizes)
	return slices.Compact(sizes), nil
}

func parseStacks(list string, haveNetavark bool) ([]stack, error) {
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.Contains(stackNames(), name) {
			return nil, fmt.Errorf("-stacks: %q is not one of %s", name, strings.Join(stackNames(), ", "))
		}
	}
	chosen := slices.DeleteFunc(slices.Clone(stacks), func(s stack) bool {
		return !slices.Contains(names, s.name) || s.maker == netavark && !haveNetavark
	})
	if len(chosen) == 0 {
		return nil, errors.New("-stacks: netavark needs -netavark")
	}
	return chosen, nil
}

func (o options) peerDir(m maker) string {
	if m == netavark {
		return o.netavark
	}
	return o.reference
}
