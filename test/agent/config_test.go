package agent

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// wantStopped requires that the agent refuses to run, with words that say why.
func (n *node) wantStopped(flags []string, words ...string) {
	n.t.Helper()
	if code := n.start(flags...).agent.Wait(); code <= 0 {
		n.t.Errorf("%q: the exit code is %d, want a refusal about %q", flags, code, words)
	}
	expect.Contains(n.t, n.agent.Log(), words...)
}

func TestBadConfigurationChangesNothing(t *testing.T) {
	with := func(keys string) string { return `{"Network": "10.244.0.0/16", ` + keys + `}` }
	// Each is a configuration, and what the error must say.
	each(t, map[string][][2]string{
		"network": {
			{`{"Network": "10.244.0.0/16",}`, "not valid JSON"},
			{`[]`, "got a JSON array, want an object"},
			{`{}`, "Network: it is missing"},
			{`{"Network": "10.244.0.0"}`, `Network: "10.244.0.0" is not an IPv4 network`},
			{`{"Network": "10.244.0.0/29"}`, "Network: 10.244.0.0/29 has no room"},
			{with(`"EnableIPv6": true`), "IPv6Network: it is missing"},
			{with(`"EnableIPv6": "yes"`), "EnableIPv6: got a JSON string, want true or false"},
			{`{"EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fd00::/48"}`, "EnableIPv4: Flannel's keys in etcd need IPv4"},
			{with(`"SubnetLen": 31`), "SubnetLen: 31 is not between 18 and 30"},
			{with(`"SubnetMin": "10.244.1.7"`), "SubnetMin: 10.244.1.7 does not start a /24"},
			{with(`"SubnetMax": "10.9.1.0"`), `SubnetMax: "10.9.1.0" is not an address in 10.244.0.0/16`},
		},
		"type": {
			{ipv4(`"Type": "ipsec"`), `Backend.Type: "ipsec" is not supported`},
			{ipv4(`"Type": "ipip"`), `Backend.Type: "ipip" is not supported`},
			{ipv4(`"Type": "alloc"`), `Backend.Type: "alloc" is not supported`},
			{ipv4(`"Type": "extension"`), `Backend.Type: "extension" is not supported`},
			{ipv4(`"Type": "tencent-vpc"`), `Backend.Type: "tencent-vpc" is not supported`},
			{with(`"Backend": "vxlan"`), "Backend: got a JSON string, want an object"},
		},
		"back end": {
			{ipv4(vxlan + `, "VNI": 16777216`), "Backend.VNI: 16777216 is more than"},
			{dualStack(vxlan + `, "VNI": 100000`), "Backend.VNI: the device's name"},
			{ipv4(vxlan + `, "Port": 70000`), "Backend.Port: got a JSON number"},
			{ipv4(vxlan + `, "MTU": 9000`), "Backend.MTU: 9000 is more than the 1500 of the link eth0"},
			{dualStack(vxlan + `, "MTU": 1300`), "is under the 1280 that IPv6 needs"},
			{dualStack(udp), "IPv6"},
			{ipv4(wireguard + `, "Mode": "both"`), `Backend.Mode: "both" is not one of`},
			{ipv4(wireguard + `, "Mode": "ipv6"`), "Backend.Mode: ipv6 needs"},
			{ipv4(wireguard + `, "PSK": "short"`), "Backend.PSK: it is not 32 bytes"},
		},
	}, func(t *testing.T, rows [][2]string) {
		s := newSite(t, "")
		n := s.node()
		before := n.Snapshot()
		for _, row := range rows {
			s.Configure(row[0])
			n.wantStopped([]string{"--ip-masq", "--write-conflist"}, row[1])
		}
		n.wantUntouched(before)
	})
}

func (n *node) wantUntouched(before []string) {
	n.t.Helper()
	n.Unchanged(before)
	expect.Equal(n.t, "files and forwarding", n.Sh("ls -d /run/flannel %s 2>/dev/null || true; cat /proc/sys/net/ipv4/ip_forward", confDir), "0")
	expect.Equal(n.t, "keys in etcd", len(n.site.keys()), 0)
}

func TestBadFlagsChangeNothing(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node()
	n.WriteFile("/run/net-conf.json", ipv4(`"Type": "ipip"`))
	n.WriteFile("/run/corrupt.json", "{\n,}")
	before := n.Snapshot()
	for flags, why := range map[string]string{
		"--no-such-flag":                               "no-such-flag",
		"--ip-masq false":                              `"false" is not a flag`,
		"--iface=eth9":                                 "match no link with an address; this host has [eth0=192.0.2.1",
		"--iface-regex=(":                              "iface-regex",
		"--public-ip=2001:db8::1":                      "--public-ip: 2001:db8::1 is not an IPv4 address",
		"--public-ip=198.51.100.7":                     "--public-ip: 198.51.100.7 is not the address of eth0",
		"--subnet-lease-renew-margin=1440":             "--subnet-lease-renew-margin: 1440 is not between 1 and 1439",
		"--iptables-resync=0":                          "--iptables-resync: 0 is not between",
		"--healthz-port=65536":                         "--healthz-port: 65536 is not between",
		"--masquerade-exempt=10.0.0.0/8":               "--masquerade-exempt: it needs --ip-masq",
		"--ip-masq --masquerade-exempt=10.0.0.1":       `"10.0.0.1" is not a network`,
		"--etcd-endpoints=":                            "--etcd-endpoints: it is empty",
		"--etcd-username=flannel":                      "--etcd-username: it goes with --etcd-password",
		"--etcd-cafile=/run/none":                      "/run/none",
		"--standalone --ip-masq":                       "--standalone: it joins no cluster",
		"--handover":                                   "--handover: it needs --uninstall",
		"--host-root=/run/none":                        "--host-root: ",
		"--kube-subnet-mgr --net-config-path=/run/not": "--net-config-path: open /run/not",

		"--kube-subnet-mgr --net-config-path=/run/net-conf.json": `/run/net-conf.json: Backend.Type: "ipip" is not supported`,
		"--kube-subnet-mgr --net-config-path=/run/corrupt.json":  "corrupt.json: the configuration is not valid JSON in UTF-8: line 2",
		"--multi-network --multus-config=/run/corrupt.json":      "corrupt.json: the configuration is not valid JSON in UTF-8: line 2",
	} {
		n.wantStopped(strings.Fields(flags), why)
	}
	n.Env = []string{"FLANNELD_IP_MASQ=perhaps"}
	n.wantStopped(nil, `FLANNELD_IP_MASQ: "perhaps" is no value for --ip-masq`)
	n.wantUntouched(before)
}

func TestConfigurationAsAnEditorSavesIt(t *testing.T) {
	t.Parallel()
	n := newSite(t, "\ufeff{\r\n\t\"network\": \"10.244.9.9/16\",\r\n\t\"SUBNETLEN\": 26,\r\n\t\"backend\": {\"type\": \"VXLAN\", \"vni\": 9}\r\n}\r").node().up()
	expect.Equal(t, "the network", n.env().Networks[0].String(), "10.244.0.0/16")
	expect.Equal(t, "the subnet's length", n.subnet().Bits(), 26)
	expect.Contains(t, n.Sh("ip -d link show flannel.9"), "vxlan id 9")
}
