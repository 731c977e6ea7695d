// Package plugins runs the built plugins, key by key, against the real kernel.
package plugins

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }

var allTypes = []string{
	"bandwidth", "bridge", "calico", "calico-ipam", "cleat", "dummy", "firewall", "flannel", "host-device", "host-local", "ipvlan", "loopback",
	"macvlan", "multus", "multus-shim", "portmap", "ptp", "sbr", "static", "tap", "tuning", "vlan", "vrf", "whereabouts",
}

// The ipam keys of most tests.
const (
	ipv4      = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24"}`
	ipv6      = `"ipam":{"type":"host-local","subnet":"fd01::/64"}`
	dualStack = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]]}`
)

const (
	isGateway      = `"isGateway":true`
	defaultGateway = `"isDefaultGateway":true`
	capable        = `"capabilities":{"portMappings":true,"bandwidth":true,"ips":true,"ipRanges":true,"mac":true}`
	store          = "/var/lib/cni/networks/net"
)

// newHost makes the test parallel, and gives it a host with one container.
func newHost(t *testing.T) (*nettest.Host, *nettest.Container) {
	t.Helper()
	t.Parallel()
	h := nettest.NewHost(t, nettest.Plugins)
	return h, h.NewContainer("c1")
}

// plugin returns a plugin's object, with every capability.
func plugin(kind string, keys ...string) string {
	object := fmt.Sprintf(`{"type":%q,%s`, kind, capable)
	for _, key := range keys {
		if key != "" {
			object += "," + key
		}
	}
	return object + "}"
}

// chain returns the configuration list of the network "net".
func chain(plugins ...string) string { return chainAt("1.0.0", plugins...) }

func chainAt(version string, plugins ...string) string {
	return fmt.Sprintf(`{"cniVersion":%q,"name":"net","plugins":[%s]}`, version, strings.Join(plugins, ","))
}

func bridge(keys ...string) string { return chain(plugin("bridge", keys...)) }

// with returns the container's call with CNI_ARGS and capability values.
func with(c *nettest.Container, args, runtime string) nettest.Call {
	call := c.Call()
	call.Args, call.Runtime = args, runtime
	return call
}

func check(h *nettest.Host, conf string, call nettest.Call, added nettest.Result) error {
	call.Prev = added.Raw
	_, err := h.Chain("CHECK", conf, call)
	return err
}

// addChecked runs ADD, and a CHECK that must pass.
func addChecked(t *testing.T, h *nettest.Host, conf string, call nettest.Call) nettest.Result {
	t.Helper()
	added := h.Add(conf, call)
	if err := check(h, conf, call, added); err != nil {
		t.Errorf("right after ADD: %v", err)
	}
	return added
}

// facts maps a script to a pattern that its output must match.
type facts map[string]string

func (f facts) holdIn(t *testing.T, ns *nettest.Namespace) {
	t.Helper()
	for script, pattern := range f {
		if out, err := ns.Try(script); err != nil || !regexp.MustCompile("(?s)"+pattern).MatchString(out) {
			t.Errorf("%s: got %q (%v), want a match of %s", script, out, err, pattern)
		}
	}
}

// port is, in a script, the host's end of the only veth; ifb is the only ifb.
const (
	port = `$(ip -brief link show type veth | sed 's/@.*//')`
	ifb  = `$(ip -brief link show type ifb | sed 's/ .*//')`
)

// trafficControl lists the qdiscs and filters, but for the empty clsact that a bridge keeps.
const trafficControl = `tc qdisc show | while read -r qdisc kind handle dev name rest; do
	if [ $kind = clsact ] && [ -n "$(ip link show $name type bridge)" ]; then tc filter show dev $name ingress
	elif [ $kind != noqueue ]; then echo $kind $name; fi
done`

// wantNoAttachments wants nothing of any attachment on the host.
func wantNoAttachments(t *testing.T, h *nettest.Host) {
	t.Helper()
	facts{
		"ip -brief link show type veth; ip -brief link show type ifb; " + trafficControl: "^$",
		"find /var/lib -path '*/attachments/*' -o -name '10.*' -o -name 'fd0*:*'":        "^$",
	}.holdIn(t, h.Namespace)
}
