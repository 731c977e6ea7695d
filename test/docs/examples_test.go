package docs

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const pluginPages = root + "/docs/reference/plugins"

// The CNI error codes that an example may give where the host lacks something.
const (
	unsupportedField = 2
	tryAgainLater    = 11
)

// optionalLinks has, for each type that needs a kernel module which a test machine may lack, arguments that make such a link.
var optionalLinks = map[string]string{
	"dummy": "type dummy", "ipvlan": "link eth0 type ipvlan", "vlan": "link eth0 type vlan id 1", "vrf": "type vrf table 1",
}

func hasType(conflist, plugin string) bool { return strings.Contains(conflist, `"type": "`+plugin+`"`) }

func TestEveryPluginHasAPageWithAnExample(t *testing.T) {
	t.Parallel()
	installed, err := os.ReadDir(nettest.Plugins)
	if err != nil {
		t.Fatal(err)
	}
	// These two share the page of the plugin whose name they extend.
	sharedPage := map[string]string{"calico-ipam": "calico", "multus-shim": "multus"}
	for _, entry := range installed {
		name := entry.Name()
		if strings.HasPrefix(name, ".") || name == "cleatd" || name == "ocicnitool" {
			continue
		} else if other, shares := sharedPage[name]; shares {
			name = other
		}
		blocks := doctest.Read(t, filepath.Join(pluginPages, name+".md")).Blocks
		if !slices.ContainsFunc(blocks, func(b doctest.Block) bool { return b.Language == "json" && hasType(b.Text, name) }) {
			t.Errorf("the page of %s has no example of it", name)
		}
	}
}

// In the pages for operators, every "json" block is a whole network.
func TestEveryExampleNetworkWorks(t *testing.T) {
	t.Parallel()
	for _, path := range files(t, ".md") {
		name, inManual := strings.CutPrefix(path, root+"/docs/")
		if !inManual || strings.HasPrefix(name, "design/") {
			continue
		}
		for _, block := range doctest.Read(t, path).Blocks {
			if block.Language == "json" {
				t.Run(name+"/"+block.Heading, func(t *testing.T) {
					t.Parallel()
					tryExample(t, block.Text)
				})
			}
		}
	}
}

// tryExample attaches a container to the network and detaches it, on a host of its own.
func tryExample(t *testing.T, conflist string) {
	host := hostFor(t, conflist)
	call := host.NewContainer("c1").Call().Publish(10000)
	result, err := host.Chain("ADD", conflist, call)
	if want := expectedRefusal(host, conflist); want != 0 {
		// A plugin validates its keys first, so these codes still show that the example is valid.
		if refusal, ok := errors.AsType[*nettest.Error](err); !ok || refusal.Code != want {
			t.Fatalf("ADD gave %v, want a refusal with code %d", err, want)
		}
		return
	} else if err != nil {
		t.Fatalf("ADD: %v", err)
	}
	if len(result.Interfaces) == 0 || strings.Contains(conflist, `"ipam"`) && len(result.IPs) == 0 {
		t.Errorf("the result lacks an interface or an address: %s", result.Raw)
	}
	for _, warning := range host.Events("warning") {
		t.Errorf("ADD logged a warning: %s", warning.Detail)
	}
	checkKeysAreKnown(t, host, conflist)
	call.Prev = result.Raw
	host.Del(conflist, call)
	if left := host.States(); len(left) > 0 {
		t.Errorf("DEL has left %v", left)
	}
}

// hostFor returns a host with the links eth0 and eth1, and with the servers that the network needs.
func hostFor(t *testing.T, conflist string) *nettest.Host {
	lan := nettest.NewLAN(t)
	node := lan.Join(nettest.Plugins)
	node.Sh("ip link add eth1 type veth peer name eth1-peer")
	inCluster := hasType(conflist, "cleat") && !strings.Contains(conflist, `"subnets"`)
	switch {
	case inCluster || hasType(conflist, "flannel") || hasType(conflist, "calico"):
		lan.StartEtcd()
		lan.Configure(`{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}`)
		node.StartAgent("--etcd-endpoints="+nettest.EtcdURL, "--ip-masq").Await()
	case hasType(conflist, "dhcp"):
		server := lan.Start(nil, "/usr/sbin/dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping",
			"--dhcp-leasefile=/run/leases", "--dhcp-range=192.0.2.100,192.0.2.199")
		nettest.Eventually(t, "the DHCP server", func() bool { return strings.Contains(server.Log(), "IP range") })
		node.StartAgent("--standalone").Await()
	}
	return node.Host
}

// expectedRefusal returns the code with which ADD must fail on this host, or 0 if it must succeed.
func expectedRefusal(host *nettest.Host, conflist string) int {
	// That plugin needs a Kubernetes API server, which only test/e2e has.
	if hasType(conflist, "whereabouts") {
		return tryAgainLater
	}
	for plugin, arguments := range optionalLinks {
		if hasType(conflist, plugin) {
			if _, err := host.Try(fmt.Sprintf("ip link add name trial %s; ip link del trial", arguments)); err != nil {
				return unsupportedField
			}
		}
	}
	return 0
}

// checkKeysAreKnown asks the doctor, because the plugins themselves ignore a misspelt key.
func checkKeysAreKnown(t *testing.T, host *nettest.Host, conflist string) {
	t.Helper()
	host.Sh("mkdir /run/net.d; cat >/run/net.d/10-example.conflist <<'END'\n%sEND", conflist)
	var findings []struct{ Level, Topic, Message string }
	// The doctor exits with 1 for a problem of any topic, so only its output counts.
	output, _ := host.Try(fmt.Sprintf("%s/cleat doctor --json --conf-dir /run/net.d --bin-dir %[1]s", host.BinDir))
	if err := json.Unmarshal([]byte(output), &findings); err != nil {
		t.Fatalf("read the doctor's findings: %v: %s", err, output)
	}
	for _, finding := range findings {
		if finding.Topic == "configuration" && finding.Level != "ok" {
			t.Errorf("the doctor says: %s", finding.Message)
		}
	}
}
