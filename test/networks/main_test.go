// Package networks tests pods with several networks, and Calico's routed pods,
// as far as that needs no API server.
package networks

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The tests mostly wait for the kernel.
	_ = flag.Set("test.parallel", "8")
	os.Exit(nettest.MainWithAgent(m.Run))
}

const (
	reference = "/usr/lib/cni"
	capable   = `"capabilities":{"portMappings":true,"bandwidth":true,"ips":true,"mac":true}`
)

// plugin returns a plugin's object, with every capability.
func plugin(kind string, keys ...string) string {
	return fmt.Sprintf(`{"type":%q,%s}`, kind, strings.Join(append([]string{capable}, keys...), ","))
}

func list(name string, plugins ...string) string { return listAt("1.0.0", name, plugins...) }

func listAt(version, name string, plugins ...string) string {
	return fmt.Sprintf(`{"cniVersion":%q,"name":%q,"plugins":[%s]}`, version, name, strings.Join(plugins, ","))
}

// leasing returns an ipam key for 10.N.0.0/24.
func leasing(n int) string {
	return fmt.Sprintf(`"ipam":{"type":"host-local","subnet":"10.%d.0.0/24","routes":[{"dst":"0.0.0.0/0"}]}`, n)
}

func multus(keys ...string) string { return listAt("1.1.0", "multi", plugin("multus", keys...)) }

func delegating(networks ...string) string {
	return multus(`"delegates":[` + strings.Join(networks, ",") + `]`)
}

// newNode makes the test parallel, and returns a node with a plugin directory of its own.
func newNode(t *testing.T) *nettest.Node {
	t.Helper()
	t.Parallel()
	n := equip(nettest.NewNode(t, nettest.Plugins))
	n.Clean = stateOf(n)
	return n
}

// equip hides the directories that the plugins use by default. Debian's plugins are there too, as ref-NAME.
func equip(n *nettest.Node) *nettest.Node {
	n.T.Helper()
	n.BinDir = "/var/lib/plugins"
	n.Sh(`mount -t tmpfs tmpfs /opt; mount -t tmpfs tmpfs /var/log
		mkdir %[1]s /run/spy; : >/run/calls; ln -s %[2]s/* %[1]s`, n.BinDir, nettest.Plugins)
	n.Must(func() (err error) {
		for _, name := range []string{"ptp", "macvlan", "bridge", "host-local", "static", "tuning", "portmap"} {
			err = errors.Join(err, os.Symlink(filepath.Join(reference, name), filepath.Join(n.BinDir, "ref-"+name)))
		}
		return err
	})
	return n
}

// stateOf is a snapshot without what a network shares.
func stateOf(n *nettest.Node) (facts []string) {
	shared := regexp.MustCompile(`/cleat/(shared/|lock$)|/lock$|last_reserved_ip|^$`)
	for _, fact := range n.Snapshot() {
		if !shared.MatchString(fact) {
			facts = append(facts, fact)
		}
	}
	return facts
}

// wantClean wants the node as it was, and nothing but lo in the pods.
func wantClean(n *nettest.Node, pods ...*nettest.Pod) {
	n.T.Helper()
	if diff := cmp.Diff(n.Clean, stateOf(n)); diff != "" {
		n.T.Fatalf("the node has changed (-before +after):\n%s\n%s", diff, n.Cleat("events | tail -n 20"))
	}
	for _, p := range pods {
		expect.Equal(n.T, "the links of "+p.ID, p.Links(), "lo")
	}
}

// addSpy adds a third party that notes its calls, runs /run/spy/NAME.before-VERB if
// that exists, and then runs the program given, or else passes prevResult on.
func addSpy(n *nettest.Node, name, program string) {
	n.T.Helper()
	n.Script(name, fmt.Sprintf(`me=/run/spy/%[1]s program=%[2]s
		echo $CNI_COMMAND %[1]s $CNI_IFNAME >>/run/calls
		input=$(cat); printf %%s "$input" >$me.$CNI_COMMAND; env | grep ^CNI_ | sort >$me.$CNI_COMMAND.env
		test ! -e $me.before-$CNI_COMMAND || . $me.before-$CNI_COMMAND
		case $CNI_COMMAND:$program in
		*:?*) printf %%s "$input" | $program;;
		ADD:) printf %%s "$input" | jq '.prevResult // {cniVersion}';;
		esac`, name, program))
}

const refuse = `echo '{"code":11,"msg":"not now: '$CNI_COMMAND'"}'; exit 1`

// beforeCall gives a spy something to do first. An empty script is nothing.
func beforeCall(n *nettest.Node, name, verb, script string) {
	n.T.Helper()
	n.WriteFile("/run/spy/"+name+".before-"+verb, script)
}

// takeCalls returns those that the spies have had since it was last asked.
func takeCalls(n *nettest.Node) string {
	n.T.Helper()
	return n.Sh("paste -sd, /run/calls; : >/run/calls")
}

// inputOf returns part of the input of a spy's latest call of a verb.
func inputOf(n *nettest.Node, name, verb, filter string) string {
	n.T.Helper()
	return n.Sh("jq -cS '%s' /run/spy/%s.%s", filter, name, verb)
}

// sendGC sends GC with a list of the containers to keep, which may be empty.
func sendGC(n *nettest.Node, network string, keep ...string) {
	n.T.Helper()
	n.GC(network, nettest.ValidAttachments(keep...))
}

// rateLimits are a pod's capabilities for the bandwidth plugin.
const rateLimits = `{"bandwidth":{"ingressRate":80000000,"ingressBurst":800000,"egressRate":90000000,"egressBurst":900000}}`
