package differential

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// scenario is a container's life: ADD, CHECK and DEL.
type scenario struct {
	name string
	// version is cniVersion, 1.0.0 by default.
	version string
	plugins []string
	// args is CNI_ARGS, and runtime has the capabilities' values.
	args, runtime string
	// setup is a script for the host, which has a link "uplink" to a machine "outside". The container is "c".
	setup string
	// prepare runs after setup, for what a script cannot do.
	prepare func(*side)
	// after runs between CHECK and DEL.
	after func(*side)
	// theirs are the reference's plugins that stand in on Cleat's side too.
	theirs []string
	// traffic also compares what becomes of connections.
	traffic bool
	// want are facts that hold for the reference after ADD. They show that the scenario does what it is meant to.
	want facts
	// refused says that the reference fails ADD.
	refused bool
}

func (s scenario) conflist() string {
	return fmt.Sprintf(`{"cniVersion":%q,"name":"net","plugins":[%s]}`, cmp.Or(s.version, "1.0.0"), strings.Join(s.plugins, ","))
}

// String has the name, and all that the plugins are told.
func (s scenario) String() string {
	return fmt.Sprintf("%s\n%s\nCNI_ARGS=%s\nruntimeConfig=%s\ntheirs=%v\n%s", s.name, s.conflist(), s.args, s.runtime, s.theirs, s.setup)
}

const capable = `"capabilities":{"portMappings":true,"bandwidth":true,"ips":true,"ipRanges":true,"mac":true,"deviceID":true}`

// plugin returns a plugin's object, with every capability.
func plugin(kind string, keys ...string) string {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return key == "" })
	return "{" + strings.Join(append([]string{`"type":` + strconv.Quote(kind), capable}, keys...), ",") + "}"
}

// one returns a chain of one plugin.
func one(kind string, keys ...string) []string { return []string{plugin(kind, keys...)} }

// side is one of the twin hosts.
type side struct {
	*nettest.Host
	t *testing.T
	scenario
	container, outside *nettest.Container
	call               nettest.Call
	// outcomes has a fact for each verb so far, and errors has what those that failed said.
	outcomes facts
	errors   []error
	// answers has the connections that were answered. A busy machine can make one seem unanswered, but not the reverse.
	answers facts
}

func newSide(t *testing.T, s scenario, binDir string) *side {
	t.Helper()
	h := &side{Host: nettest.NewHost(t, binDir), t: t, scenario: s, outcomes: facts{}, answers: facts{}}
	h.outside, h.container = h.Uplink(), h.NewContainer("c")
	h.call = h.container.Call()
	h.call.Args, h.call.Runtime = s.args, s.runtime
	if s.traffic {
		h.outside.Sh("ip route add 10.0.0.0/8 via %s; ip route add fd00::/8 via %s", nettest.HostV4, nettest.HostV6)
		h.outside.Serve("outside", 80)
		h.container.Serve("c", 80)
	}
	h.Sh("%s", s.setup)
	if s.prepare != nil {
		s.prepare(h)
	}
	return h
}

// run notes a verb's outcome as the fact called name.
func (h *side) run(name, verb string) {
	call := h.call
	if verb == "ADD" {
		call.Prev = nil
	}
	result, err := h.Chain(verb, h.conflist(), call)
	if h.outcomes[name] = "ok"; err != nil {
		h.outcomes[name], h.errors = "refused", append(h.errors, err)
		if refusal, ok := errors.AsType[*nettest.Error](err); ok {
			h.outcomes[name] = fmt.Sprint("refused with ", refusal.Code)
		}
	} else if verb == "ADD" {
		h.call.Prev = result.Raw
	}
}

// check asks each plugin by itself. None has a good reason to fail, so a failure is allowed only by its words.
func (h *side) check() {
	for i, object := range h.plugins {
		alone, outcome := scenario{version: h.version, plugins: []string{object}}, "ok"
		if _, err := h.Chain("CHECK", alone.conflist(), h.call); err != nil {
			outcome, _, _ = strings.Cut(strings.ReplaceAll(err.Error(), h.BinDir+"/", ""), "\n")
		}
		h.outcomes[fmt.Sprint("CHECK ", i)] = strings.TrimSpace(strings.TrimPrefix(outcome, "CHECK "))
	}
}

// twins are the reference's side and Cleat's.
type twins struct {
	t            *testing.T
	scenario     scenario
	theirs, ours *side
	// used has the allowances that were needed.
	used map[string]bool
}

func compare(t *testing.T, s scenario) {
	w := twins{t, s, newSide(t, s, nettest.Reference), newSide(t, s, nettest.Mixed(t, s.theirs...)), map[string]bool{}}
	w.both(func(h *side) { h.run("ADD", "ADD") })
	added := w.theirs.outcomes["ADD"] == "ok"
	if added == s.refused {
		t.Fatalf("the reference's ADD: %s %v\n%s", w.theirs.outcomes["ADD"], w.theirs.errors, s)
	}
	switch {
	case added != (w.ours.outcomes["ADD"] == "ok"):
		w.agree("ADD", nil, func(h *side) facts { return h.outcomes })
	case !added:
		w.agree("a failed ADD", s.want, (*side).leftovers)
	default:
		if s.version == "" || s.version >= "0.4.0" {
			w.both((*side).check)
		}
		w.agree("ADD", s.want, (*side).observe)
		w.both(func(h *side) {
			if h.outcomes = (facts{}); s.after != nil {
				s.after(h)
			}
			h.run("DEL", "DEL")
		})
		w.agree("DEL", nil, (*side).remains)
	}
	for _, a := range allowances {
		if a.example == s.name && !w.used[a.name] {
			t.Errorf("the difference %s is allowed, and does not show here", a.name)
		}
	}
}

func (w twins) both(act func(*side)) {
	act(w.theirs)
	act(w.ours)
}

// agree requires that the sides come to differ only as is allowed. The kernel finishes some things
// after a plugin has ended, such as a link's carrier and its link-local address.
func (w twins) agree(after string, want facts, observe func(*side) facts) {
	w.t.Helper()
	for deadline := time.Now().Add(nettest.Scaled(*timeout)); ; time.Sleep(500 * time.Millisecond) {
		theirs, ours := observe(w.theirs), observe(w.ours)
		var faults []string
		used := map[string]bool{}
		for _, line := range differences(theirs, ours) {
			if name := allowed(w.scenario, "after "+after+": "+line); name == "" {
				faults = append(faults, line)
			} else {
				used[name] = true
			}
		}
		for _, name := range slices.Sorted(maps.Keys(want)) {
			if theirs.get(name) != want[name] {
				faults = append(faults, fmt.Sprintf("%s is %s with the reference, and is meant to be %s", name, theirs.get(name), want[name]))
			}
		}
		if len(faults) > 0 && time.Now().Before(deadline) {
			continue
		}
		if maps.Copy(w.used, used); len(faults) > 0 {
			w.t.Errorf("after %s (the reference => Cleat):\n  %s\nthe reference said %v\nCleat said %v\n%s",
				after, strings.Join(faults, "\n  "), w.theirs.errors, w.ours.errors, w.scenario)
		}
		return
	}
}
