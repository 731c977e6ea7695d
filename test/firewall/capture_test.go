package firewall

import (
	"fmt"
	"net"
	"testing"
)

func TestOnlyTheHostsAddressesAreTranslated(t *testing.T) {
	inEachCase(t, shapes, func(_ *testing.T, h *host, n network) {
		h.Outside.Serve("outside", 443)
		h.Outside.Serve("outside", 444)
		h.start("greedy", n, tcp(443), tcp(444).on(v4.far), tcp(444).on(v6.far))
		client, other := h.start("client", n), h.start("other", n)
		other.Serve("other", 443)
		for _, f := range dualStack {
			addAddress(h.Outside.Namespace, "lo", f.far)
			client.Reaches("greedy", f.host, 443)
			for address, server := range map[string]string{other.addr(f): "other", f.outside: "outside", f.far: "outside"} {
				client.Reaches(server, address, 443)
				h.Reaches(server, address, 443)
			}
			client.Reaches("outside", f.far, 444)
			h.Reaches("outside", f.far, 444)
		}
	})
}

var serviceAddress = map[family]string{v4: "10.96.0.1", v6: "fd96::1"}

// hookServices makes the chain KUBE-SERVICES, and puts it first as kube-proxy does.
func (h *host) hookServices() {
	h.t.Helper()
	h.iptables("-t nat -N KUBE-SERVICES", "-t nat -I PREROUTING -j KUBE-SERVICES", "-t nat -I OUTPUT -j KUBE-SERVICES")
}

func proxyInIPTables(h *host, backend *pod) {
	h.hookServices()
	for _, f := range dualStack {
		dnat := " -j DNAT --to-destination " + net.JoinHostPort(backend.addr(f), "80")
		h.iptablesFor(f, "-t nat -A KUBE-SERVICES -p tcp --dport 443 -d "+serviceAddress[f]+dnat,
			"-t nat -A KUBE-SERVICES -p tcp --dport 30080 -m addrtype --dst-type LOCAL"+dnat)
	}
}

func proxyInNFTables(h *host, backend *pod) {
	for _, f := range dualStack {
		h.Sh(`nft 'table %[1]s kube-proxy {
			chain services { %[1]s daddr %[2]s tcp dport 443 dnat to %[3]s; fib daddr type local tcp dport 30080 dnat to %[3]s; }
			chain in { type nat hook prerouting priority -100; jump services; }
			chain out { type nat hook output priority -100; jump services; }
		}'`, f.nft, serviceAddress[f], net.JoinHostPort(backend.addr(f), "80"))
	}
}

func TestServicesWin(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		driver driver
		proxy  func(*host, *pod)
	}{
		"nft beside nftables":     {nft, proxyInNFTables},
		"nft beside iptables-nft": {nft, proxyInIPTables},
		"iptables-legacy":         {legacy, proxyInIPTables},
		"iptables-nft":            {iptablesNFT, proxyInIPTables},
	} {
		for _, proxyFirst := range []bool{true, false} {
			parallel(t, fmt.Sprintf("%s/proxy first %t", name, proxyFirst), func(t *testing.T) {
				h, n := newHost(t, row.driver), network{native: true}
				backend, client := h.start("backend", network{native: true, number: 1}), h.start("client", n)
				if proxyFirst {
					row.proxy(h, backend)
				}
				h.start("greedy", n, tcp(443), tcp(30080))
				if !proxyFirst {
					row.proxy(h, backend)
				}
				h.Sh("ip link add services type bridge")
				for _, f := range dualStack {
					addAddress(h.Namespace, "services", serviceAddress[f])
					client.Reaches("backend", serviceAddress[f], 443)
					h.Outside.Reaches("backend", f.host, 30080)
					h.Reaches("backend", f.host, 30080)
					h.Outside.Reaches("greedy", f.host, 443)
				}
			})
		}
	}
}

// In IPVS mode kube-proxy translates nothing in the NAT table. It accepts a
// Service's packets there, and serves them as the host's own.
func TestIPVSServicesWin(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		h.Sh("ip link add kube-ipvs0 type bridge")
		h.Serve("service", 443)
		h.hookServices()
		h.start("greedy", network{}, tcp(443))
		client := h.start("client", network{})
		for _, f := range dualStack {
			addAddress(h.Namespace, "kube-ipvs0", serviceAddress[f])
			h.iptablesFor(f, "-t nat -A KUBE-SERVICES -j ACCEPT -d "+serviceAddress[f])
			client.Reaches("service", serviceAddress[f], 443)
			client.Reaches("greedy", f.host, 443)
		}
	})
}
