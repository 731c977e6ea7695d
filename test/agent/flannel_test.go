package agent

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const subnetEnv = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.7.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"

// withSubnetFile returns a host with no agent, as one is that runs flanneld.
func withSubnetFile(t *testing.T) *node {
	t.Helper()
	n := newLAN(t).node()
	n.WriteFile("/run/flannel/subnet.env", subnetEnv)
	return n
}

func flannelWith(keys string) string { return conflist("cbr0", `{"type": "flannel", `+keys+`}`) }

func TestFlannelSavesWhatStockWould(t *testing.T) {
	t.Parallel()
	n := withSubnetFile(t)
	n.pod("p", strings.Replace(bridged, "1.1.0", "0.3.1", 1))
	expect.Equal(t, "the saved file", n.Sh("cat /var/lib/cni/flannel/p; stat -c ' %%a' /var/lib/cni/flannel/p"), stockDelegate+" 600")
}

func TestFlannelKeys(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	n.WriteFile("/run/my.env", "\ufeffFLANNEL_NETWORK=10.244.0.0/16,10.245.0.0/16\r\nFLANNEL_SUBNET=10.244.7.1/24\r\nFLANNEL_MTU=1450\r\nFLANNEL_IPMASQ=false\r\n")
	p := n.newPod("p", flannelWith(`"subnetFile": "/run/my.env", "dataDir": "/run/saved", "capabilities": {"ips": true},
		"delegate": {"bridge": "mine0", "MTU": 1300}, "ipam": {"dataDir": "/run/leases", "routes": [{"dst": "192.0.2.0/24"}]}`))
	p.Call.Runtime = `{"ips": ["10.244.7.99/24"]}`
	wantMasquerade(p.MustRun("ADD"))
	expect.Contains(t, p.Sh("ip route; ip link"), "10.244.0.0/16 via 10.244.7.1", "10.245.0.0/16 via 10.244.7.1", "192.0.2.0/24 via 10.244.7.1", "mtu 1300")
	expect.Contains(t, n.Sh("ip addr show mine0; ls /run/saved/p /run/leases/cbr0/10.244.7.99"), "10.244.7.1/24")
	p.MustRun("DEL")
	expect.Equal(t, "what is left", n.Sh("find /run/saved /run/leases -name p -o -name '10.*'"), "")
}

func TestFlannelRefusals(t *testing.T) {
	t.Parallel()
	n := withSubnetFile(t)
	n.WriteFile("/run/short.env", strings.Replace(subnetEnv, "FLANNEL_MTU=1450\n", "", 1))
	before := withoutStores(n.Snapshot())
	for i, r := range []struct {
		keys string
		code int
		why  string
	}{
		{`"delegate": {"name": "other"}`, invalidConfig, "delegate.name"},
		{`"delegate": {"ipam": {}}`, invalidConfig, "delegate.ipam"},
		{`"delegate": {"type": "missing"}`, invalidConfig, "delegate.type"},
		{`"delegate": {"type": "../bridge"}`, invalidConfig, "delegate.type"},
		{`"delegate": {"type": "flannel"}`, invalidConfig, "delegate.type"},
		{`"delegate": {"type": "portmap"}`, invalidConfig, "delegate.type"},
		{`"delegate": {"mtu": "big"}`, 0, "mtu"},
		{`"ipam": {"routes": {}}`, invalidConfig, "ipam.routes"},
		{`"subnetFile": "/run/short.env"`, tryAgainLater, "FLANNEL_MTU"},
		{`"subnetFile": "/run/none.env"`, tryAgainLater, "/run/none.env"},
	} {
		p := n.newPod(fmt.Sprint("p", i), flannelWith(r.keys))
		expect.Refused(t, p.Run("ADD"), r.code, r.why)
		p.MustRun("DEL")
	}
	expect.Equal(t, "changes", difference(before, withoutStores(n.Snapshot())), "")
}

// withDebians replaces some of the host's plugins with Debian's.
func (n *node) withDebians(plugins ...string) {
	n.t.Helper()
	dir := n.t.TempDir()
	n.Sh("cp -as %s/. %s; cd %[2]s; for name in %s; do ln -sf /usr/lib/cni/$name; done", n.BinDir, dir, strings.Join(plugins, " "))
	n.Sh("rm %s/.cleat-plugins", dir) // An agent would put back the plugins that this lists.
	n.BinDir = dir
}

func TestFlannelLifeCycle(t *testing.T) {
	type row struct {
		delegate, version string
		debians           []string
	}
	each(t, map[string]row{
		"Cleat's bridge":  {"bridge", "1.1.0", nil},
		"Debian's bridge": {"bridge", "1.0.0", []string{"bridge", "host-local"}},
		"Debian's ptp":    {"ptp", "1.0.0", []string{"ptp"}},
	}, func(t *testing.T, r row) {
		n := withSubnetFile(t)
		n.withDebians(r.debians...)
		network := strings.Replace(flannelWith(`"delegate": {"type": "`+r.delegate+`"}`), "1.1.0", r.version, 1)
		first := n.pod("first", network)
		before := n.Snapshot()

		for i, damage := range []string{"true", "rm $saved", ": >$saved", "echo '{\"name' >$saved", "mv /run/flannel /run/away"} {
			p := n.pod(fmt.Sprint("p", i), network)
			p.TalksTo(first)
			p.MustRun("CHECK")
			n.Sh("saved=/var/lib/cni/flannel/%s; %s", p.ID, damage)
			p.MustRun("DEL").MustRun("DEL")
			if changes := n.Changes(before); len(changes) > 0 {
				t.Fatalf("after %q, DEL leaves %q", damage, changes)
			}
		}
		n.Sh("mv /run/away /run/flannel")

		first.Sh("ip addr flush dev eth0")
		expect.Refused(t, first.Run("CHECK"), 0, first.Result.Addr(0))
	})
}

// Stock names the saved file after the container alone.
func TestFlannelAttachesAContainerTwice(t *testing.T) {
	t.Parallel()
	n := withSubnetFile(t)
	n.WriteFile("/run/second.env", strings.ReplaceAll(subnetEnv, "10.244", "10.245"))
	first := n.pod("p", bridged)
	second := *first
	second.Network = conflist("second", `{"type": "flannel", "subnetFile": "/run/second.env", "delegate": {"bridge": "second0"}}`)
	second.Call.IfName = "net1"
	second.MustRun("ADD").MustRun("DEL")
	expect.Equal(t, "leases", fmt.Sprint(n.Leases("cbr0"), n.Leases("second")), "[10.244.7.2] []")
	expect.Contains(t, n.Sh("cat /var/lib/cni/flannel/p"), `"name":"cbr0"`)
	first.MustRun("CHECK")

	second.MustRun("ADD")
	first.MustRun("DEL")
	second.MustRun("CHECK").MustRun("DEL")
	expect.Equal(t, "what is left", fmt.Sprint(n.Leases("cbr0"), n.Leases("second"), n.Sh("ls /var/lib/cni/flannel")), "[] []")
}

func TestFlannelGCAndStatus(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	status := func() error {
		_, err := n.Chain("STATUS", bridged, nettest.Call{})
		return err
	}
	expect.Refused(t, status(), notAvailable, "subnet.env")
	n.WriteFile("/run/flannel/subnet.env", subnetEnv)
	expect.Equal(t, "STATUS", status(), nil)

	kept := n.pod("kept", bridged)
	before := n.Snapshot()
	n.Kill(n.pod("dead", bridged, 8080).Container)
	n.Kill(n.stockPod("stock").Container)
	if _, err := n.Chain("GC", bridged, nettest.Call{Extra: `{"cni.dev/valid-attachments": [{"containerID": "kept", "ifname": "eth0"}]}`}); err != nil {
		t.Fatal(err)
	}
	n.Unchanged(before)
	kept.MustRun("CHECK")
}
