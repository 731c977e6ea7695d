package firewall

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestAllowedSources(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		// These are all that Kubernetes can ask for, but for the last.
		n.portmap = keys{
			"allowedSources":       []string{"192.0.2.0/24", "2001:db8::/64"},
			"portRanges":           []string{"9000-9099"},
			"allowedSourcesByPort": keys{"443/tcp": []string{"0.0.0.0/0", "::/0"}, "9001": []string{v4.far, v6.far}, "4": []string{"127.0.0.1", v4.outside}},
		}
		p := h.newPod("a", n, tcp(8080), udp(8080), tcp(443), tcp(9000), udp(9000), tcp(4), udp(53).from(v4.far, v4.spare, v6.spare)).serving(81, 82).add()
		neighbour := h.start("neighbour", n)
		for _, port := range []int{8080, 9000, 9001, 4, 53} {
			h.Serve("host", port)
		}
		for _, f := range dualStack {
			for _, source := range []string{f.far, f.spare} {
				addAddress(h.Outside.Namespace, "eth0", source)
			}
		}
		enforced := func() {
			t.Helper()
			for _, f := range dualStack {
				wantSource(t, h.Outside.Reaches("a", f.host, 8080), f.outside)
				h.Outside.Reaches("a", f.host, 9000)
				h.Outside.Reaches("host", f.host, 9001)
				h.Outside.Reaches("a:82", f.host, 9002)
				neighbour.Reaches("a", f.host, 443)
				neighbour.Reaches("host", f.host, 8080)
				p.Reaches("host", f.host, 9000)
				for _, row := range []struct {
					source string
					port   int
					want   string
				}{
					{f.spare, 8080, "a"}, {f.far, 8080, "host"}, {f.far, 9000, "host"}, {f.far, 9001, "a:81"},
					{f.spare, 53, "a"}, {f.outside, 53, "host"}, {f.far, 53, "host"},
				} {
					newSenderAt(t, h.Outside.Namespace, row.source, f.host, row.port).reaches(row.want)
				}
			}
			h.Outside.Reaches("a", v4.host, 4)
			h.Outside.Reaches("host", v6.host, 4)
			h.Reaches("a", "127.0.0.1", 4)
			h.Reaches("host", "127.0.0.1", 8080)
			p.must("CHECK")
		}
		enforced()
		if h.saveRules(); n.native {
			h.flush()
			h.Cleat("repair")
		} else {
			h.loadRules()
		}
		enforced()
		h.del(p, neighbour)
		h.wantNothingLeft()
	})
}

// The flow's translation is still right, as the address and the port are the same. Only its source is not.
func TestSteadySenderLosesAPortThatIsRestricted(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{}
		h.Serve("host", 53)
		p := h.start("a", n, udp(53))
		s := newSender(t, h.Outside.Namespace, v4.host, 53)
		s.reaches("a")
		h.flush()
		h.iptables("-t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT") // It keeps the kernel translating.
		p.Call.Runtime, p.Call.Prev = encode(keys{"portMappings": []mapping{udp(53).from(v4.far)}}), p.Result.Raw
		h.Add(encode(keys{"cniVersion": "1.0.0", "name": "net0", "plugins": []keys{
			{"type": "portmap", "backend": h.driver.backend, "capabilities": keys{"portMappings": true}},
		}}), p.Call)
		s.reaches("host")
	})
}

func TestExemptDestinations(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		exempt := []string{"198.51.100.0/24", v6.far}
		env := filepath.Join(t.TempDir(), "subnet.env")
		if err := os.WriteFile(env, []byte("FLANNEL_NETWORK=10.89.0.0/16\nFLANNEL_SUBNET=10.89.3.1/24\nFLANNEL_MTU=1500\nFLANNEL_IPMASQ=false\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		for _, f := range dualStack {
			addAddress(h.Outside.Namespace, "eth0", f.far)
		}
		var pods []*pod
		for i, n := range []network{
			{link: keys{}}, {native: true, link: keys{}}, {link: keys{"type": "ptp"}},
			{families: []family{v4}, link: keys{
				"type": "flannel", "subnetFile": env, "ipam": keys{}, "delegate": keys{"isDefaultGateway": true, "ipMasqBackend": h.driver.backend},
			}},
		} {
			n.number, n.link["ipMasqExempt"] = i, exempt
			h.routeFromOutside(n)
			pods = append(pods, h.start(fmt.Sprint("pod", i), n, tcp(8080+i)))
		}
		plain := h.start("plain", network{})
		h.saveRules()
		h.loadRules()
		for _, f := range dualStack {
			wantSource(t, plain.Reaches("outside", f.far, 80), f.host)
		}
		for i, p := range pods {
			p.works(8080 + i)
			for _, f := range p.network.stack() {
				wantSource(t, p.Reaches("outside", f.far, 80), p.addr(f))
			}
			p.must("CHECK")
		}
		h.del(append(pods, plain)...)
		h.wantNothingLeft()
	})
}

func TestInternalNetwork(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.bridgeNetfilter(true)
		h.Serve("host", 8080)
		n := network{native: true, link: keys{"internal": true}}
		h.routeFromOutside(n)
		a, b := h.start("a", n, tcp(8080)), h.start("b", n)
		if routes := a.Sh("ip route show default; ip -6 route show default"); routes != "" {
			t.Errorf("it has a way out: %s", routes)
		}
		h.Sh("nft 'add table inet witness; add chain inet witness out { type filter hook postrouting priority 0; }; " +
			"add rule inet witness out iifname . oifname { br0 . uplink, uplink . br0 } counter'")
		for _, f := range dualStack {
			a.Sh("ip route add default via %s", n.gateway(f))
			b.Reaches("a", a.addr(f), 80)
			h.Reaches("a", a.addr(f), 80)
			h.Outside.Reaches("host", f.host, 8080)
			// Either direction alone would be a leak, which a missing answer cannot show.
			newSender(t, a.Namespace, f.outside, 80).ask()
			newSender(t, h.Outside.Namespace, a.addr(f), 80).ask()
		}
		if counted := h.Sh("nft list table inet witness"); !strings.Contains(counted, "packets 0 ") {
			t.Errorf("packets crossed the host:\n%s", counted)
		}
		a.must("CHECK")
		h.del(a, b)
		h.wantNothingLeft()
	})
}

func TestRunWithRangesSourcesAndExemptions(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Serve("host", 7001)
	addAddress(h.Outside.Namespace, "eth0", v4.far)
	h.Outside.Sh("ip route add 10.213.0.0/22 via %s", v4.host)
	got := h.Cleat(fmt.Sprintf(`run -p %[1]s:7000-7009:90-99 --allow-from %[2]s,10.0.0.1 --masquerade-exempt %[3]s -- sh -ec '
		busybox nc -ll -p 91 -e busybox echo -n inside & server=$!
		trap "kill $server" EXIT
		until ss -Hltn | grep -q :91; do sleep 0.01; done
		for from in outside $$; do
			[ $from = outside ] && enter="ip netns exec outside" || enter=
			$enter busybox nc -w 10 %[1]s 7001; echo
		done
		busybox nc -w 10 %[3]s 80; echo; busybox nc -w 10 %[2]s 80' </dev/null`, v4.host, v4.outside, v4.far))
	if want := "inside\nhost 10.213.0.2\noutside 10.213.0.2\noutside " + v4.host; got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}

	h.Sh(`mkdir /run/conf; echo '%s' >/run/conf/net0.conflist`, network{}.conflist(""))
	for flags, want := range map[string]string{
		"-p 7000-7009:80":                        "differ in length",
		"-p 7009-7000:7009-7000":                 "ranges such as",
		"--allow-from 10.0.0.0/8":                "--publish",
		"-p 80:80 --allow-from ''":               "at least one network",
		"-p 80:80 --allow-from office":           `"office" is not an address`,
		"--masquerade-exempt 10/8":               `"10/8" is not an address`,
		"--masquerade-exempt ::1 --network net0": "masquerade-exempt",
		"-p 80:80 --allow-from ::1 --network net0 --conf-dir /run/conf --bin-dir /usr/lib/cni": "/usr/lib/cni/portmap",
	} {
		if _, err := h.Try(fmt.Sprintf("%s/cleat run %s -- true", nettest.Plugins, flags)); err == nil || !strings.Contains(strings.SplitN(err.Error(), "-- true", 2)[1], want) {
			t.Errorf("%s: got %v, want a refusal with %q", flags, err, want)
		}
	}
	h.wantNothingLeft()
}

func TestBadRangesAndSources(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	plugin := func(k keys) network { return network{native: true, link: k} }
	p := h.newPod("a", network{})
	for _, row := range []struct {
		mention  string
		n        network
		mappings []mapping
	}{
		{"hostPortEnd", plugin(nil), []mapping{tcp(80).through(79, 80)}},
		{"hostPortEnd", plugin(nil), []mapping{tcp(80).through(65536, 80)}},
		{"up to 65536", plugin(nil), []mapping{tcp(80).through(81, 65535)}},
		{"up to 65536", plugin(keys{"portRanges": []string{"80-81"}}), []mapping{tcp(80).through(0, 65535)}},
		{"overlaps", plugin(nil), []mapping{tcp(80).through(89, 80), tcp(89).through(99, 89)}},
		{"overlaps", plugin(nil), []mapping{tcp(80).through(89, 80), tcp(85).on(v4.host)}},
		{"container ports 85 and 80", plugin(nil), []mapping{tcp(80).through(89, 80), tcp(85)}},
		{"different allowed sources", plugin(nil), []mapping{tcp(80), tcp(80).from(v4.far)}},
		{"different allowed sources", plugin(nil), []mapping{tcp(80), tcp(80).on(v4.host).from(v4.far)}},
		{"allowedSources[0]", plugin(nil), []mapping{tcp(80).from("fe80::1%eth0")}},
		{"nobody could use", plugin(nil), []mapping{tcp(80).on(v4.host).from(v6.far)}},
		{"nobody could use", plugin(keys{"allowedSources": []string{v4.spare}}), []mapping{tcp(80).from(v4.far)}},
		{`write "allowedSources"`, plugin(keys{"allowed_sources": []string{v4.far}}), []mapping{tcp(80)}},
		{`write "allowedSourcesByPort"`, plugin(keys{"allowedSourceByPort": keys{"80": []string{v4.far}}}), []mapping{tcp(80)}},
		{"allowedSources: it is empty", plugin(keys{"allowedSources": []string{}}), nil},
		{"allowedSources: 257 entries", plugin(keys{"allowedSources": make([]string, 257)}), nil},
		{"allowedSourcesByPort.80: it is empty", plugin(keys{"allowedSourcesByPort": keys{"80": nil}}), nil},
		{"overlaps", plugin(keys{"allowedSourcesByPort": keys{"80/tcp": []string{v4.far}, "1-99": []string{v4.far}}}), nil},
		{"portRanges", plugin(keys{"portRanges": []string{"80-90/icmp"}}), nil},
		{"ipMasqExempt[0]", plugin(keys{"ipMasqExempt": []string{"10.0.0.0/33"}}), nil},
		{"ipMasqExempt", plugin(keys{"ipMasqExempt": []string{v4.far}, "internal": true}), nil},
		{"--masquerade-exempt", network{link: keys{"ipMasqExempt": []string{v4.far}, "ipMasq": false}}, nil},
		{"gateways[0]", plugin(keys{"gateways": []string{v4.far}}), nil},
		{"routes[0].dst", plugin(keys{"routes": []keys{{}}}), nil},
	} {
		p.network, p.Call.Runtime = row.n, encode(keys{"portMappings": row.mappings})
		expect.Refused(t, p.run("ADD"), invalidConfig, row.mention)
	}
	h.wantNothingLeft()
}
