package torture

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// A history is steps, one after another, and a step is operations that run at
// once. Any part of a history is one too, which is what lets it shrink.
type (
	history []step
	step    []op
)

// op is one operation: a call of a whole chain, a command, or a fault.
type op struct {
	Do  verb `json:"do"`
	How mode `json:"how,omitempty"`
	// Name is the container's. For GC, it is one that the runtime's list omits although it lives.
	Name    string        `json:"name,omitempty"`
	Network string        `json:"network,omitempty"`
	Pod     string        `json:"pod,omitempty"`
	Ports   []port        `json:"ports,omitempty"`
	Limit   bool          `json:"limit,omitempty"`
	Kill    *nettest.Kill `json:"kill,omitempty"`
	// Shape is what a container becomes. The plain one wakes a container that is silent.
	Shape nettest.Shape `json:"shape,omitempty"`
	// Stays keeps the namespace after DEL.
	Stays      bool               `json:"stays,omitempty"`
	Corruption nettest.Corruption `json:"tear,omitempty"`
	// Room is how many blocks or inodes a full disk has left.
	Room uint64 `json:"room,omitempty"`
	// Drops says that the host's own rules drop forwarded traffic.
	Drops bool `json:"drops,omitempty"`
}

type verb string

const (
	add        verb = "ADD"
	del        verb = "DEL"
	check      verb = "CHECK"
	gc         verb = "GC"
	cleatGC    verb = "cleat gc"
	repair     verb = "cleat repair"
	die        verb = "death"
	reboot     verb = "reboot"
	corrupt    verb = "tear"
	disk       verb = "disk"
	flush      verb = "flush"
	switchTo   verb = "switch"
	agent      verb = "agent"
	reshape    verb = "reshape"
	files      verb = "files"
	thirdParty verb = "third party"
)

// mode tells a verb's forms apart.
type mode string

const (
	// DEL with only the three names, and GC with a list.
	bare, listed mode = "bare", "listed"
	// An ADD by the reference plugins.
	byReference mode = "reference"
	// What is corrupted: a container's record, its leases, all its records, those and its leases, or the files that are nobody's.
	record, leases, records, everything, hints mode = "record", "leases", "records", "everything", "hints"
	// What the disk runs out of, or that it takes no writes, or that all is well with it again.
	blocks, inodes, readOnly, freed mode = "blocks", "inodes", "read-only", "freed"
	// What people do to the files: they delete some or all, take a copy, and put the latest copy back.
	noLeases, noLedger, noFiles, saved, restored mode = "no leases", "no ledger", "none", "saved", "restored"
	// The third party hangs for one step, or is missing until it is back.
	hung, missing, back mode = "hung", "missing", "back"
	// What a flush removes: every table, or only the rules in their chains.
	tables, chains mode = "tables", "chains"
	// Where the host keeps its own rules.
	nft, legacy mode = "nft", "legacy"
	// The agent is started unless it runs, stopped, restarted, or killed and started.
	start, stop, restart, crash mode = "start", "stop", "restart", "crash"
)

// port is a host port, as in "tcp/7000". Each leads to the container's port 80.
type port string

var allPorts = []port{"tcp/7000", "tcp/7001", "tcp/7002", "tcp/7003", "udp/7000", "udp/7001"}

func (p port) split() (protocol string, number int) {
	protocol, text, _ := strings.Cut(string(p), "/")
	number, _ = strconv.Atoi(text)
	return protocol, number
}

func (s step) String() string {
	text, _ := json.Marshal(s) // Nothing in it can fail to encode.
	return string(text)
}

// String gives a step to a line, as parseHistory reads them.
func (h history) String() string {
	var text strings.Builder
	for _, s := range h {
		fmt.Fprintln(&text, s)
	}
	return text.String()
}

func parseHistory(text []byte) (h history, err error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	for decoder.More() {
		var s step
		if err := decoder.Decode(&s); err != nil {
			return nil, fmt.Errorf("step %d: %w", len(h)+1, err)
		}
		h = append(h, s)
	}
	return h, nil
}

func (h history) operations() (count int) {
	for _, s := range h {
		count += len(s)
	}
	return count
}

func (s step) hasMode(how mode) bool {
	return slices.ContainsFunc(s, func(o op) bool { return o.How == how })
}

func (s step) count(verbs ...verb) (count int) {
	for _, o := range s {
		for _, v := range verbs {
			if o.Do == v {
				count++
			}
		}
	}
	return count
}
