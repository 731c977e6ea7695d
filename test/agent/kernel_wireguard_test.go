//go:build vm

package agent

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var withoutKernelWireGuard = []string{"CLEAT_WITHOUT=wireguard"}

// kernelDevices lists the node's links that the kernel's WireGuard runs.
func (n *node) kernelDevices() string {
	n.t.Helper()
	return n.Sh("ip -brief link show type wireguard | cut -d' ' -f1 | sort | xargs")
}

// wg is what the wg program would be used for. It applies changes to flannel-wg, and reads that device.
func (n *node) wg(changes ...wgtypes.Config) (device *wgtypes.Device) {
	n.t.Helper()
	n.Must(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		for _, change := range changes {
			if err := client.ConfigureDevice("flannel-wg", change); err != nil {
				return err
			}
		}
		device, err = client.Device("flannel-wg")
		return err
	})
	return device
}

func TestKernelWireGuardModes(t *testing.T) {
	type row struct{ netConf, devices, endpoint string }
	const psk = `, "PSK": "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=", "PersistentKeepaliveInterval": 25`
	each(t, map[string]row{
		"separate":  {dualStack(wireguard), "flannel-wg flannel-wg-v6", "192.0.2.2:51820"},
		"over ipv4": {dualStack(wireguard + `, "Mode": "ipv4", "ListenPort": 4500` + psk), "flannel-wg", "192.0.2.2:4500"},
		"over ipv6": {dualStack(wireguard + `, "Mode": "ipv6"`), "flannel-wg", "[2001:db8::2]:51820"},
		"auto":      {dualStack(wireguard + `, "Mode": "auto"`), "flannel-wg", "192.0.2.2:51820"},
	}, func(t *testing.T, r row) {
		a, b := newSite(t, r.netConf).pair()
		near, far := a.pod("near", routed), b.pod("far", routed)
		near.TalksTo(far)
		far.TalksTo(near)
		for i := range far.Result.IPs {
			if err := sendWhole(near, far.Result.Addr(i), 1420); err != nil {
				t.Errorf("a full packet to %s: %v", far.Result.Addr(i), err)
			}
			if err := sendWhole(near, far.Result.Addr(i), 1421); !errors.Is(err, unix.EMSGSIZE) {
				t.Errorf("a byte over the MTU: got %v, want EMSGSIZE", err)
			}
		}
		peers := a.wg().Peers
		if len(peers) != 1 || peers[0].ReceiveBytes == 0 || peers[0].TransmitBytes < 1420 {
			t.Fatalf("the kernel's peers are %+v, want one that carried the packets", peers)
		}
		expect.Equal(t, "the peer's endpoint", peers[0].Endpoint.String(), r.endpoint)
		expect.Equal(t, "a preshared key is in use", peers[0].PresharedKey != wgtypes.Key{}, strings.Contains(r.netConf, "PSK"))
		for _, n := range []*node{a, b} {
			expect.Equal(t, "the kernel's devices", n.kernelDevices(), r.devices)
			expect.Lacks(t, n.agent.Log(), "level=ERROR", "event=restore", "running WireGuard in the agent")
		}
	})
}

func TestKernelWireGuardBesideEmbedded(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(wireguard+`, "PSK": "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA="`))
	a, b := s.node(), s.node()
	b.Env = withoutKernelWireGuard
	meet(a.start("--ip-masq"), b.start("--ip-masq"))
	near, far := a.pod("near", routed), b.pod("far", bridged)
	near.TalksTo(far)
	far.TalksTo(near)
	expect.Equal(t, "the first node's kernel devices", a.kernelDevices(), "flannel-wg flannel-wg-v6")
	expect.Equal(t, "the second node's kernel devices", b.kernelDevices(), "")

	// They swap engines, and keep their keys.
	key := a.wg().PublicKey
	a.Env, b.Env = b.Env, a.Env
	a.restart()
	b.restart()
	awaitPath(near, far)
	expect.Equal(t, "the first node's kernel devices", a.kernelDevices(), "")
	expect.Equal(t, "the first node's key", b.wg().Peers[0].PublicKey, key)
}

func TestKernelWireGuardOutlivesTheAgent(t *testing.T) {
	t.Parallel()
	a, b := newSite(t, ipv4(wireguard)).pair()
	near, far := a.pod("near", routed), b.pod("far", routed)
	key, end := a.wg().PublicKey, startStream(near, far)
	a.restart()
	a.agent.Kill()
	far.TalksTo(near)
	// The device has the only other copy of the key.
	a.Sh("rm /run/flannel/wgkey")
	a.up(a.flags...)
	end()
	expect.Equal(t, "the key", a.wg().PublicKey, key)
	expect.Equal(t, "entries written", a.agent.Metric("cleat_overlay_changes_total"), 0)
	expect.Equal(t, "repairs", len(a.Events("restore")), 0)

	a.stop()
	a.Cleat("uninstall --force --bin-dir /var/lib/none --conf-dir " + confDir)
	expect.Equal(t, "the devices after uninstall", a.kernelDevices(), "")
}

func TestKernelWireGuardHeals(t *testing.T) {
	t.Parallel()
	a, b := newSite(t, ipv4(wireguard)).pair()
	near, far := a.pod("near", routed), b.pod("far", routed)
	near.TalksTo(far)
	for _, damage := range []string{"ip link set flannel-wg down", "ip link del flannel-wg"} {
		logged := a.repairsLogged()
		a.Sh("%s", damage)
		nettest.Eventually(t, "a repair after "+damage, func() bool { return a.repairsLogged() > logged })
		awaitPath(far, near)
	}
	// The kernel sends no event of these, so the timer finds them.
	before := a.wg()
	a.wg(wgtypes.Config{PrivateKey: &wgtypes.Key{1, 2, 3}, ListenPort: new(9), ReplacePeers: true})
	nettest.Eventually(t, "the key, the port and the peer", func() bool {
		now := a.wg()
		return now.PublicKey == before.PublicKey && now.ListenPort == before.ListenPort && len(now.Peers) == 1
	})
	awaitPath(far, near)
}

// So many take several netlink messages, both to write and to read.
func TestKernelWireGuardTakesManyPeers(t *testing.T) {
	t.Parallel()
	const count, batch = 1000, 125
	s := newSite(t, `{"Network": "10.0.0.0/8", "SubnetLen": 24, "Backend": {`+wireguard+`}}`)
	for first := 0; first < count; first += batch {
		var puts strings.Builder
		for i := first; i < first+batch; i++ {
			high, low := byte(1+i/250), byte(1+i%250)
			fmt.Fprintf(&puts, "put %s10.%d.%d.0-24 %q\n", subnetKeys, high, low,
				fmt.Sprintf(`{"PublicIP":"198.18.%d.%d","BackendType":"wireguard","BackendData":{"PublicKey":"%s"}}`, high, low, wgtypes.Key{9, high, low}))
		}
		s.Etcdctl("txn <<'EOF'\n\n" + puts.String() + "\n\nEOF")
	}
	n := s.node().up()
	n.awaitMetric(`cleat_peers{state="routed"}`, count)
	peers := n.wg().Peers
	expect.Equal(t, "peers", len(peers), count)
	for _, peer := range peers {
		high, low := peer.PublicKey[1], peer.PublicKey[2]
		var allowed []string
		for _, subnet := range peer.AllowedIPs {
			allowed = append(allowed, subnet.String())
		}
		expect.Equal(t, "a peer", fmt.Sprint(peer.Endpoint, allowed), fmt.Sprintf("198.18.%[1]d.%[2]d:51820 [10.%[1]d.%[2]d.0/24]", high, low))
	}
	n.restart()
	expect.Equal(t, "entries written after a restart", n.agent.Metric("cleat_overlay_changes_total"), 0)
	s.Etcdctl("del --prefix " + subnetKeys + "10.2.")
	nettest.Eventually(t, "a quarter of the peers to go", func() bool { return len(n.wg().Peers) == count-250 })
}
