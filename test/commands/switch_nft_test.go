package commands

import (
	"crypto/sha512"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const plainBridge = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
	{"type": "bridge", "bridge": "br0", "isDefaultGateway": true,
	 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.0.0/28"}], [{"subnet": "fd00:89::/64"}]]}},
	{"type": "portmap", ` + capabilities + `}]}`

// Debian's reference plugins predate their nftables back end, so its rules are written here.
func addNFTTables(n *nettest.Node) {
	for _, family := range []string{"ip", "ip6"} {
		n.Sh(`nft -f - <<'END'
			table %s cni_hostport {
				chain hostports {}
				chain hostip_hostports {}
				chain masquerading { type nat hook postrouting priority 100; }
				chain prerouting { type nat hook prerouting priority -100; fib daddr type local jump hostip_hostports; fib daddr type local jump hostports; }
			}
			table inet cni_plugins_masquerade { chain masq_checks {}; }
			table bridge nat { chain PREROUTING { type filter hook prerouting priority -300; }; }
END`, family)
	}
	n.Sh(`nft add rule bridge nat PREROUTING counter comment '"ebtables"'`)
}

func startWithNFT(n *nettest.Node, id string, port int) *nettest.Pod {
	p := startPod(n, id)
	p.Ports = []int{port}
	hash := func(text string) string { return fmt.Sprintf("%.8x", sha512.Sum512([]byte(text))) }
	masquerade := fmt.Sprintf("%.128s", fmt.Sprintf("%s-%s, net: web, if: eth0, id: %s", hash("web"), hash("eth0:"+id), id))
	n.Sh("nft -f - <<'END'\n%s\nEND", strings.NewReplacer("ID", id, "V4", p.Result.Addr(0), "V6", p.Result.Addr(1), "PORT", fmt.Sprint(port),
		"TAG", masquerade, "VETH", p.Result.Interfaces[1].Name, "MAC", p.Result.Interfaces[2].Mac).Replace(`
		add rule ip cni_hostport hostports tcp dport PORT dnat to V4:80 comment "ID"
		add rule ip cni_hostport hostip_hostports ip daddr 192.0.2.1 udp dport PORT dnat to V4:80 comment "ID"
		add rule ip cni_hostport masquerading ip saddr V4 ip daddr V4 masquerade comment "ID"
		add rule ip6 cni_hostport hostports tcp dport PORT dnat to [V6]:80 comment "ID"
		add rule inet cni_plugins_masquerade masq_checks ip saddr V4 ip daddr != 10.89.0.0/28 masquerade comment "TAG"
		add rule inet cni_plugins_masquerade masq_checks ip6 saddr V6 ip6 daddr != fd00:89::/64 masquerade comment "TAG"
		add chain bridge nat cni-br-iface-ID-eth0
		add chain bridge nat cni-br-iface-ID-eth0-mac
		add rule bridge nat PREROUTING iifname "VETH" jump cni-br-iface-ID-eth0 comment "macspoofchk-ID-eth0"
		add rule bridge nat cni-br-iface-ID-eth0 jump cni-br-iface-ID-eth0-mac comment "macspoofchk-ID-eth0"
		add rule bridge nat cni-br-iface-ID-eth0-mac ether saddr MAC return comment "macspoofchk-ID-eth0"
		add rule bridge nat cni-br-iface-ID-eth0-mac drop comment "macspoofchk-ID-eth0"`))
	return p
}

func TestSwitchFromTheirNFTables(t *testing.T) {
	t.Parallel()
	n := withReference(t, plainBridge, "nft")
	addNFTTables(n)
	// These are long enough to be cut short in a comment.
	id := func(name string) string { return name + strings.Repeat("0", 90) }
	living, deleted, stale := startWithNFT(n, id("living"), 8080), startWithNFT(n, id("deleted"), 8081), startWithNFT(n, id("stale"), 80)
	later := startWithNFT(n, id("later"), 8082)
	n.Kill(stale.Container)
	mentions := strings.Count(n.Rules(), "living")
	runCleat(n, 0, "install --replace")

	n.Del(plainBridge, deleted.Call)
	expect.Contains(t, n.Rules(), "!deleted", "stale")

	competitor := newPod(n, "rival")
	competitor.Call.Runtime = `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}`
	_, err := n.Chain("ADD", plainBridge, competitor.Call)
	expect.Contains(t, fmt.Sprint(err), "code 100", "container living")
	n.Del(plainBridge, competitor.Call)

	ingress := startPod(n, "ingress", 80)
	n.Serves(ingress, living)
	n.Outside.Reaches("ingress", nettest.HostV6, 80)
	runCleat(n, 0, "events", "freed the unrecorded lease on "+stale.Result.Addr(0)) // The network's first ADD did.
	n.Kill(later.Container)
	runCleat(n, 0, "gc", "masquerade", "spoof check", "lease", "!kept")
	expect.Contains(t, n.Rules(), "!stale", "!later", `"ebtables"`)
	if count := strings.Count(n.Rules(), "living"); count != mentions {
		t.Errorf("the living container is named %d times:\n%s", count, n.Rules())
	}
	n.Serves(ingress, living)
}

// Their rules for all of a container's interfaces share a comment, and go together.
func TestLivingPortsBesideADeadAddressInDoubt(t *testing.T) {
	t.Parallel()
	n := withReference(t, plainBridge, "nft")
	addNFTTables(n)
	dead, living := startPod(n, "dead"), startWithNFT(n, "twice", 8080)
	n.Kill(dead.Container)
	n.Sh(`printf 'twice\r\neth1' >/var/lib/cni/networks/web/%[1]s
		nft 'insert rule ip cni_hostport hostports tcp dport 8081 dnat to %[1]s:80 comment "twice"'
		ip link add stranger master br0 type veth peer name strangers-end`, dead.Result.Addr(0))
	runCleat(n, 0, "install --replace")
	keep := nettest.Call{Extra: `{"cni.dev/valid-attachments": [{"containerID": "twice", "ifname": "eth0"}]}`}
	if _, err := n.Chain("GC", strings.Replace(plainBridge, "1.0.0", "1.1.0", 1), keep); err != nil {
		t.Fatal(err)
	}
	runCleat(n, 0, "events", "freed the unrecorded lease on "+dead.Result.Addr(0))
	n.Serves(living)
}
