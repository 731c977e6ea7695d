package firewall

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// unboundUDP counts the datagrams that have reached the host and found no socket.
func (h *host) unboundUDP() string {
	h.t.Helper()
	return h.Sh(`awk '$1 == "Udp:" {unbound = $3} END {print unbound}' /proc/net/snmp`)
}

func (h *host) qdiscs() string {
	h.t.Helper()
	return h.Sh("tc qdisc show | sed /noqueue/d")
}

// wantLoopbackPrivate has a pod try the host's service on 127.0.0.1, after a flush.
func (p *pod) wantLoopbackPrivate() {
	p.host.t.Helper()
	p.host.flush()
	routeLoopbackTo(p.Namespace, p.network.gateway(v4))
	_, _ = p.Fetch("udp", "127.0.0.1", 9001, 50*time.Millisecond)
	p.CannotReach("127.0.0.1", 9000)
	if arrived := p.host.unboundUDP(); arrived != "0" {
		p.host.t.Errorf("%s UDP packets reached the host's loopback", arrived)
	}
}

func TestLoopbackStaysPrivateAfterAFlush(t *testing.T) {
	type row struct {
		network
		bridgeNetfilter bool
		// shared is the qdisc that stays with the network.
		shared string
	}
	inEachCase(t, map[string]row{
		"bridge with br_netfilter": {network{native: true}, true, "qdisc clsact ffff: dev br0 parent ffff:fff1"},
		"ptp":                      {network{link: keys{"type": "ptp"}}, false, ""},
	}, func(t *testing.T, h *host, r row) {
		h.bridgeNetfilter(r.bridgeNetfilter)
		h.ServeAt("private", "127.0.0.1:9000")
		p := h.start("a", r.network, tcp(8080), udp(8080))
		h.Reaches("a", "127.0.0.1", 8080)
		if reply, err := h.Fetch("udp", "127.0.0.1", 8080, 10*time.Second); reply.Name != "a" {
			t.Errorf("UDP on 127.0.0.1: %v", err)
		}
		p.wantLoopbackPrivate()

		// The test can tell: this is the host with no filter.
		link := h.localnetLinks()[0]
		h.Sh("tc filter del dev %s ingress", link)
		p.Reaches("private", "127.0.0.1", 9000)
		h.del(p)
		if h.wantNothingLeft(); h.qdiscs() != r.shared {
			t.Errorf("DEL has left the qdiscs %q, want %q", h.qdiscs(), r.shared)
		}
	})
}

// sendFrame sends a UDP datagram to port 9001 from eth0, under some tags of VLAN 0.
func sendFrame(p *pod, to net.HardwareAddr, source, destination string, tags []uint16) {
	frame := slices.Concat(to, []byte{2, 0, 0, 0, 0, 1})
	for _, kind := range tags {
		frame = append(frame, byte(kind>>8), byte(kind), 0x20, 0)
	}
	header := slices.Concat([]byte{0x45, 0, 0, 28, 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0},
		netip.MustParseAddr(source).AsSlice(), netip.MustParseAddr(destination).AsSlice())
	sum := 0
	for i := 0; i < len(header); i += 2 {
		sum += int(header[i])<<8 | int(header[i+1])
	}
	sum = ^(sum % 0xffff)
	header[10], header[11] = byte(sum>>8), byte(sum)
	frame = slices.Concat(frame, []byte{8, 0}, header, []byte{0x23, 0x29, 0x23, 0x29, 0, 8, 0, 0})
	p.Must(func() error {
		eth0, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		return unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: eth0.Index})
	})
}

// The kernel takes a frame of VLAN 0 for an untagged one, however many such tags it has.
func TestLocalnetFilterSeesTaggedFrames(t *testing.T) {
	t.Parallel()
	for name, n := range map[string]network{"bridge": {}, "ptp": {link: keys{"type": "ptp"}}, "an administrator's bridge": {number: 1}} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.bridgeNetfilter(false)
			h.Sh("ip link add br1 type bridge")
			p := h.start("a", n, tcp(8080))
			h.flush()
			h.Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
			mac, _ := net.ParseMAC(p.Result.Interfaces[0].Mac)
			send := func() {
				for _, tags := range [][]uint16{nil, {unix.ETH_P_8021Q}, {unix.ETH_P_8021Q, unix.ETH_P_8021Q}, {unix.ETH_P_8021Q, unix.ETH_P_8021AD}} {
					sendFrame(p, mac, p.addr(v4), "127.0.0.53", tags)
				}
				sendFrame(p, mac, "127.0.0.2", n.gateway(v4), nil)
				sendFrame(p, mac, p.addr(v4), n.gateway(v4), []uint16{unix.ETH_P_8021Q})
			}
			if send(); h.unboundUDP() != "1" {
				t.Errorf("%s datagrams came in, want only the one with no loopback address", h.unboundUDP())
			}
			h.Must(shape.LocalnetFilter{Link: h.localnetLinks()[0]}.RemoveWithoutLoss)
			if send(); h.unboundUDP() == "2" {
				t.Error("the frames do not come in with no filter either, so the test cannot tell")
			}
		})
	}
}

func TestLocalnetFilterBesideBandwidth(t *testing.T) {
	t.Parallel()
	const (
		ptp       = `{"type":"ptp","ipam":{"type":"host-local","subnet":"10.89.0.0/24","routes":[{"dst":"0.0.0.0/0"}]}}`
		portmap   = `{"type":"portmap","capabilities":{"portMappings":true}}`
		bandwidth = `{"type":"bandwidth","egressRate":8000000,"egressBurst":800000}`
		// The last release had no filter, and the redirect came first.
		asReleased = `ifb=$(ip -brief link show type ifb | cut -d' ' -f1); tc qdisc del dev $veth clsact; tc qdisc add dev $veth ingress
			tc filter add dev $veth parent ffff: prio 1 protocol all u32 match u32 0 0 action mirred egress redirect dev $ifb
			rm -r /var/lib/cni/cleat/localnet/filtered; sed -i 's/"rendering":[0-9]*,//' /run/cleat/firewall.memo`
	)
	for name, row := range map[string]struct{ plugins, script string }{
		"portmap first":   {portmap + "," + bandwidth, ""},
		"bandwidth first": {bandwidth + "," + portmap, ""},
		"upgraded":        {portmap + "," + bandwidth, asReleased},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.ServeAt("private", "127.0.0.1:9000")
			conflist := `{"cniVersion":"1.0.0","name":"net0","plugins":[` + ptp + "," + row.plugins + "]}"
			p := h.newPod("a", network{}, tcp(8080))
			p.Result = h.Add(conflist, p.Call)
			h.Sh("veth=%s; %s", p.Result.Interfaces[0].Name, row.script)
			h.del(h.start("other", network{number: 1}))
			h.Reaches("a", "127.0.0.1", 8080)
			check := p.Call
			check.Prev = p.Result.Raw
			if _, err := h.Chain("CHECK", conflist, check); err != nil {
				t.Error(err)
			}
			sent := func() string { return h.Sh("tc -s qdisc show dev %s | grep Sent", p.Result.Interfaces[2].Name) }
			before := sent()
			if h.Reaches("a", p.addr(v4), 80); sent() == before {
				t.Errorf("the pod's packets pass by its limit: %s", before)
			}
			p.wantLoopbackPrivate()
			h.Del(conflist, p.Call)
			h.wantNothingLeft()
		})
	}
}

func TestLocalnetFilterComesBack(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.ServeAt("private", "127.0.0.1:9000")
	p := h.start("a", network{native: true}, tcp(8080))
	h.Sh("tc qdisc del dev br0 clsact")
	h.Drifted("a", "the localnet filter of br0")
	nettest.Repaired(t, p.run("CHECK"), "br0 lacks the localnet filter")
	p.wantLoopbackPrivate()
}

func TestLocalnetFilterBesideOtherFilters(t *testing.T) {
	t.Parallel()
	for _, qdisc := range []string{"ingress", "clsact"} {
		parallel(t, qdisc, func(t *testing.T) {
			h := newHost(t, nft)
			const add = "tc filter add dev br0 ingress prio %d protocol ip u32 match ip src 203.0.113.1 classid 1:1"
			h.Sh("ip link add br0 type bridge; tc qdisc add dev br0 %s; "+add, qdisc, 1)
			p := h.start("a", network{}, tcp(8080))
			// Behind another filter, Cleat's might never see a packet.
			if p.works(8080); len(h.localnetLinks()) > 0 {
				t.Error("route_localnet is on with no filter")
			}
			h.wantEvent("published ports do not answer on 127.0.0.1")

			h.Sh("tc filter del dev br0 ingress; "+add, 5)
			before := h.Sh("tc filter show dev br0 ingress")
			h.Cleat("repair")
			h.Reaches("a", "127.0.0.1", 8080)
			h.del(p)
			if now := h.Sh("tc filter show dev br0 ingress"); now != before {
				t.Errorf("the filters have changed from\n%s\nto\n%s", before, now)
			}
		})
	}
}

// AWS's policy agent and Calico attach to a pod's veth after ADD, and take whichever qdisc is there.
// One of the kind ingress would run their egress programs on the packets of the other direction.
func TestLocalnetFilterLeavesRoomForEgressFilters(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	p := h.start("a", network{link: keys{"type": "ptp"}}, tcp(8080))
	veth := p.Result.Interfaces[0].Name
	h.Sh("tc filter add dev %s egress prio 7 protocol ip u32 match ip src 203.0.113.1 classid 1:1", veth)
	if ingress := h.Sh("tc filter show dev %s ingress", veth); strings.Contains(ingress, "u32") || !strings.Contains(ingress, "direct-action") {
		t.Errorf("want only the localnet filter, got:\n%s", ingress)
	}
	h.Reaches("a", "127.0.0.1", 8080)
}

func TestAdministratorsNATToLoopbackStillWorks(t *testing.T) {
	inEachCase(t, map[string]string{"on the link": "br0", "on all": "all"}, func(_ *testing.T, h *host, link string) {
		h.bridgeNetfilter(true)
		h.ServeAt("private", "127.0.0.1:9000")
		h.Sh("ip link add br0 type bridge; echo 1 >/proc/sys/net/ipv4/conf/%s/route_localnet", link)
		h.iptablesFor(v4, "-t nat -A PREROUTING -i br0 -p tcp --dport 9000 -j DNAT --to 127.0.0.1")
		p := h.start("a", network{}, tcp(8080))
		p.Reaches("private", p.network.gateway(v4), 9000)
		h.Reaches("a", "127.0.0.1", 8080)
	})
}

func TestLocalnetFilterOutlastsALostLedger(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{}
	h.ServeAt("private", "127.0.0.1:9000")
	h.Sh("ip link add br0 type bridge")
	p := h.start("a", n, tcp(8080))
	h.Sh("rm -r /var/lib/cni/cleat /run/cleat")
	h.del(h.start("b", n, tcp(8081)))
	h.Reaches("a", "127.0.0.1", 8080)
	p.wantLoopbackPrivate()
	h.Cleat(fmt.Sprintf("uninstall --force --bin-dir %s --conf-dir %[1]s", t.TempDir()))
	if left := h.qdiscs() + strings.Join(h.localnetLinks(), " "); left != "" {
		t.Errorf("uninstall has left %s", left)
	}
}

// Rootless runtimes call the plugins in a user namespace, which may not load BPF programs.
func TestLocalnetFilterInAUserNamespace(t *testing.T) {
	t.Parallel()
	h := nettest.NewHost(t, nettest.Plugins)
	shown := h.Sh(`unshare --map-root-user --net --mount sh -e <<-'END'
		mount -t tmpfs none /run; mount -t tmpfs none /var/lib; ip link set lo up; ip netns add a
		echo '{"cniVersion":"1.0.0","name":"n","type":"cleat","bridge":"br0","subnets":["10.89.0.0/24"],
			"runtimeConfig":{"portMappings":[{"hostPort":8080,"containerPort":80}]}}' |
			CNI_COMMAND=ADD CNI_CONTAINERID=a CNI_NETNS=/run/netns/a CNI_IFNAME=eth0 CNI_PATH=%s %[1]s/cleat >&2
		cat /proc/sys/net/ipv4/conf/br0/route_localnet; tc filter show dev br0 ingress
		END`, h.BinDir)
	if !strings.HasPrefix(shown, "1\n") || !strings.Contains(shown, "direct-action") {
		t.Errorf("want route_localnet and its filter, got %s", shown)
	}
}

// Shared entries stay while an attachment without a record may need them. One for a deleted link or address is of no use to any.
func TestDELLeavesNoSharedEntryForItsLinkBesideUnrecordedContainers(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		router := h.plugSecondUplink()
		h.inEachFamily(bySource)
		alone := func(number int) network {
			address := keys{"address": fmt.Sprintf("10.89.%d.2/32", number), "gateway": "169.254.1.1"}
			ipam := keys{"type": "static", "addresses": []keys{address}, "routes": []keys{{"dst": v4.whole}}}
			return network{number: number, families: []family{v4}, link: keys{"type": "ptp", "ipam": ipam}}
		}
		leaving, staying := h.start("a", alone(1), tcp(8080)), h.start("b", alone(2), tcp(8081))
		h.Sh("rm -r /var/lib/cni/cleat /run/cleat")
		h.del(leaving)
		left := h.Rules() + h.markRules()
		for p, want := range map[*pod]bool{leaving: false, staying: true} {
			for _, word := range []string{p.Result.Interfaces[0].Name, p.addr(v4)} {
				if strings.Contains(left, word) != want {
					t.Errorf("%s is named: %t, want %t\n%s", word, !want, want, left)
				}
			}
		}
		staying.works(8081)
		router.Reaches("b", onSecond[v4], 8081)
		h.Reaches("b", "127.0.0.1", 8081)
	})
}
