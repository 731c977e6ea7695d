package ocicni_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// spyScript is a plugin that logs its calls, and fails or blocks when told to.
const spyScript = `#!/bin/sh
conf=$(cat)
if [ $CNI_COMMAND = VERSION ]; then
	echo '{"cniVersion": "1.1.0", "supportedVersions": ["0.3.1", "0.4.0", "1.0.0", "1.1.0"]}'
	exit
fi
printf '{"Verb": "%s", "ID": "%s", "Netns": "%s", "Args": "%s", "PID": %s, "Conf": %s}\n' \
	$CNI_COMMAND "$CNI_CONTAINERID" "$CNI_NETNS" "$CNI_ARGS" $$ "$conf" >>$0.log
while [ -e $0.block-$CNI_COMMAND ]; do sleep 0.02; done
if [ -e $0.fail-$CNI_COMMAND ]; then
	echo '{"code": 50, "msg": "the spy refuses"}'
	exit 1
fi
[ $CNI_COMMAND = ADD ] || exit 0
# Keys come in order, and no test has one between these two.
case $conf in
*'"prevResult":'*) printf %s "$conf" | sed -E 's/.*"prevResult":(.*),"type":.*/\1/' ;;
*) echo '{}' ;;
esac
`

type spy struct {
	n    *node
	path string
	// plugin is the spy's entry for a list.
	plugin string
}

type spyCall struct {
	Verb, ID, Netns, Args string
	PID                   int
	Conf                  map[string]json.RawMessage
}

func (n *node) newSpy(name string) spy {
	n.t.Helper()
	s := spy{n, filepath.Join(n.extra, name), fmt.Sprintf(`{"type": %q}`, name)}
	n.check(os.WriteFile(s.path+".log", nil, 0o644))
	n.check(os.WriteFile(s.path, []byte(spyScript), 0o755))
	return s
}

// order makes the spy "fail" or "block" on a verb, until undo is called.
func (s spy) order(what, verb string) (undo func()) {
	flag := s.path + "." + what + "-" + verb
	s.n.check(os.WriteFile(flag, nil, 0o644))
	return func() { s.n.check(os.Remove(flag)) }
}

func (s spy) calls(verb string) (calls []spyCall) {
	s.n.t.Helper()
	log, err := os.ReadFile(s.path + ".log")
	s.n.check(err)
	for line := range bytes.Lines(log) {
		var call spyCall
		if json.Unmarshal(line, &call) == nil && call.Verb == verb {
			calls = append(calls, call)
		}
	}
	return calls
}

// last waits for a call with the verb, and returns the latest.
func (s spy) last(verb string) spyCall {
	s.n.t.Helper()
	nettest.Eventually(s.n.t, verb+" to reach the spy", func() bool { return len(s.calls(verb)) > 0 })
	calls := s.calls(verb)
	return calls[len(calls)-1]
}
