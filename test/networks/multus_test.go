package networks

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	primary   = listAt("1.1.0", "primary", plugin("ptp", leasing(1)), plugin("portmap"), plugin("bandwidth"))
	secondary = listAt("1.1.0", "secondary", plugin("macvlan", `"master":"uplink"`, `"ipam":{"type":"host-local","subnet":"198.51.100.0/24"}`), plugin("portmap"))
)

// warmUp gives the node what its networks share, and takes that for clean.
func warmUp(n *nettest.Node) *nettest.Node {
	n.T.Helper()
	n.NewPod("warm", primary).Ask(rateLimits).Publish(1).MustRun("ADD", "DEL").Destroy()
	n.Sh("rm /var/lib/cni/networks/primary/last_reserved_ip.0")
	n.Clean = stateOf(n)
	return n
}

func TestDelegates(t *testing.T) {
	n := warmUp(newNode(t))
	single := `{"cniVersion":"0.3.1","name":"single","type":"ptp","ipam":{"type":"host-local","subnet":"10.3.0.0/24"}}`
	p := n.NewPod("p", delegating(primary, secondary, single)).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("STATUS", "ADD", "CHECK")
	expect.Equal(t, "links", p.Links(), "eth0 lo net1 net2")
	expect.Contains(t, string(p.Result.Raw), `"1.1.0"`, "10.1.0.2/24", "!net1")
	n.Outside.Reaches("p", nettest.HostV4, 8080)
	n.Outside.Sh("ip addr add 198.51.100.1/24 dev eth0")
	n.Outside.Reaches("p", "198.51.100.2", 80)
	n.Reaches("p", "10.3.0.2", 80)

	p.MustRun("ADD", "CHECK")
	expect.Equal(t, "leases after a repeat", n.Leases("primary"), []string{p.Result.Addr(0)})
	p.Sh("ip addr flush dev net1")
	expect.Refused(t, p.Run("CHECK"), 999, "secondary", "net1")
	p.Network, p.Call = multus(), nettest.Call{ID: "p", IfName: "eth0"}
	wantClean(n, p.MustRun("DEL", "DEL"))
}

func TestWaysToNameTheClusterNetwork(t *testing.T) {
	n := warmUp(newNode(t))
	n.PrivateEtc()
	n.WriteFile("/run/net.d/00-multus.conf", multusConf)
	n.WriteFile("/run/net.d/05-torn.conflist", `{"name":`)
	n.WriteFile("/run/net.d/10-primary.conflist", "\ufeff"+strings.ReplaceAll(primary, ",", ",\r\n"))
	n.WriteFile("/run/net.d/20-other.conf", `{"cniVersion":"0.4.0","name":"other","type":"ptp",`+leasing(2)+`}`)
	n.WriteFile("/etc/cni/multus/net.d/x.json", `{"cniVersion":"1.0.0","name":"third","type":"ptp",`+leasing(3)+`}`)
	for keys, subnet := range map[string]string{
		`"clusterNetwork":"/run/net.d/10-primary.conflist"`:                  "10.1.",
		`"clusterNetwork":"/run/net.d/20-other.conf"`:                        "10.2.",
		`"clusterNetwork":"/run/net.d"`:                                      "10.1.",
		`"clusterNetwork":"/host/run/net.d/"`:                                "10.1.",
		`"clusterNetwork":"/hostroot/run/net.d/20-other.conf"`:               "10.2.",
		`"CLUSTERNETWORK":"other","confdir":"/host/run/net.d"`:               "10.2.",
		`"clusterNetwork":"third","delegates":[` + primary + `]`:             "10.3.",
		`"delegates":[` + primary + `],"defaultNetworks":["third"]`:          "10.1.",
		`"clusterNetwork":"third","retryDeleteOnError":true,"cniConf":"/no"`: "10.3.",
	} {
		p := n.NewPod("p", multus(keys)).MustRun("STATUS", "ADD", "CHECK")
		expect.Contains(t, p.Result.Addr(0), subnet)
		expect.Equal(t, "links", p.Links(), "eth0 lo")
		p.MustRun("DEL").Destroy()
	}
	wantClean(n)
}

func TestDefaultNetworks(t *testing.T) {
	n := warmUp(newNode(t))
	n.WriteFile("/run/net.d/1.conflist", primary)
	n.WriteFile("/run/net.d/2.conflist", secondary)
	const keys = `"confDir":"/run/net.d","clusterNetwork":"primary","defaultNetworks":["secondary","/run/net.d/2.conflist"]`
	for _, r := range []struct{ more, namespace, links string }{
		{"", "default", "eth0 lo net1 net2"}, {"", "kube-system", "eth0 lo"},
		{`,"systemNamespaces":["infra"]`, "infra", "eth0 lo"}, {`,"systemNamespaces":["infra"]`, "kube-system", "eth0 lo net1 net2"},
	} {
		p := n.NewPod("p", multus(keys+r.more)).SandboxOf(r.namespace, "web", "").MustRun("ADD")
		expect.Equal(t, fmt.Sprint(r), p.Links(), r.links)
		p.MustRun("DEL").Destroy()
	}
	wantClean(n)
}

func TestBinDirComesFirst(t *testing.T) {
	n := newNode(t)
	addSpy(n, "mine", reference+"/ptp")
	n.Sh("mkdir -p /opt/cni/bin /run/bin; cp %[1]s/mine /opt/cni/bin/ptp; mv %[1]s/mine /run/bin/macvlan", n.BinDir)
	for keys, kind := range map[string]string{`"logLevel":"error"`: "ptp", `"binDir":"/host/run/bin"`: "macvlan"} {
		p := n.NewPod(kind, multus(keys, `"delegates":[`+list("net", plugin(kind, leasing(1)))+`]`)).MustRun("ADD")
		p.Network = multus()
		wantClean(n, p.MustRun("DEL"))
		expect.Equal(t, keys, takeCalls(n), "ADD mine eth0,DEL mine eth0")
	}
}

func TestReadinessIndicator(t *testing.T) {
	n := warmUp(newNode(t))
	p := n.NewPod("p", multus(`"readinessindicatorfile":"/host/run/ready"`, `"delegates":[`+primary+`]`)).MustRun("DEL")
	expect.Refused(t, p.Run("STATUS"), 50, "readinessindicatorfile")
	added := make(chan error)
	go func() { added <- p.Run("ADD") }()
	n.Sh("sleep 0.3")
	wantClean(n, p)
	n.WriteFile("/run/ready", "")
	expect.Equal(t, "ADD", <-added, nil)
	p.MustRun("STATUS")
	n.Sh("rm /run/ready")
	wantClean(n, p.MustRun("DEL"))
}

func TestAuxiliaryChain(t *testing.T) {
	n := warmUp(newNode(t))
	addSpy(n, "vendor", "")
	n.WriteFile("/run/net.d/1.conflist", primary)
	n.WriteFile("/run/net.d/extra/1.conf", `{"type":"tuning","sysctl":{"net.ipv4.conf.IFNAME.arp_ignore":"2"}}`)
	n.WriteFile("/run/net.d/extra/2.conf", `{"type":"vendor"}`)
	for _, path := range []string{"/run/net.d/1.conflist", "/host/run/net.d/"} {
		p := n.NewPod("p", multus(`"auxiliaryCNIChainName":"extra","clusterNetwork":"`+path+`"`)).MustRun("ADD", "CHECK")
		expect.Equal(t, "the sysctl", p.Sh("cat /proc/sys/net/ipv4/conf/eth0/arp_ignore"), "2")
		wantClean(n, p.MustRun("DEL"))
		expect.Equal(t, "calls", takeCalls(n), "ADD vendor eth0,CHECK vendor eth0,DEL vendor eth0")
		p.Destroy()
	}
}

func TestLogKeys(t *testing.T) {
	n := warmUp(newNode(t))
	logging := func(keys string) string {
		return multus(`"logFile":"/host/var/log/m/multus.log"`, keys, `"delegates":[`+primary+`]`)
	}
	stderr := func(network string) string {
		p := n.NewPod("p", network)
		defer p.Destroy()
		defer p.MustRun("DEL")
		return n.Sh(`jq '.plugins[0] + {name, cniVersion}' <<'END' | CNI_COMMAND=ADD CNI_CONTAINERID=p CNI_IFNAME=eth0 CNI_NETNS=%s CNI_PATH=%s %[2]s/multus 2>&1 >/dev/null
%s
END`, p.Path, n.BinDir, network)
	}
	expect.Equal(t, "stderr", stderr(logging(`"logLevel":"error"`)), "")
	expect.Contains(t, stderr(logging(`"logLevel":"Verbose"`)), "[verbose]", "Add eth0", "![debug]")
	expect.Equal(t, "stderr", stderr(logging(`"logLevel":"debug","logToStderr":false`)), "")
	expect.Contains(t, n.Sh("cat /var/log/m/multus.log"), "[debug]", "DEL")

	n.Sh("touch /var/log/m/multus-2001-01-01T00-00-00.000.log.gz /var/log/m/multus-notes.log")
	for range 3 {
		n.Sh("truncate -s 1M /var/log/m/multus.log")
		stderr(logging(`"logLevel":"verbose","logOptions":{"maxSize":1,"maxBackups":2}`))
	}
	expect.Equal(t, "the logs", n.Sh("gzip -t /var/log/m/*.gz; ls /var/log/m | sed 's/-2.*log/-TIME/' | sort | xargs"), "multus-TIME.gz multus-TIME.gz multus-notes.log multus.log")
}

func TestDelegateWithTheHeadsName(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ptp", "ref-ptp", "macvlan"} {
		t.Run(kind, func(t *testing.T) {
			n := warmUp(newNode(t))
			addSpy(n, "last", "")
			network := delegating(list("multi", plugin(kind, leasing(1)), plugin("portmap"), plugin("last")), secondary)
			p := n.NewPod("p", network).Ask(rateLimits).Publish(8080).MustRun("ADD", "ADD")
			if expect.Equal(t, "links", p.Links(), "eth0 lo net1"); kind != "ref-ptp" {
				p.MustRun("CHECK")
			}
			sendGC(n, network, "p")
			expect.Equal(t, "links after GC", p.Links(), "eth0 lo net1")
			wantClean(n, p.MustRun("DEL"))

			beforeCall(n, "last", "ADD", refuse)
			expect.Refused(t, p.Run("ADD"), 11, "not now")
			wantClean(n, p)
		})
	}
}

func TestShimNeedsTheAgentForAPod(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", strings.Replace(delegating(primary), `"multus"`, `"multus-shim"`, 1)).SandboxOf("default", "web", "")
	expect.Refused(t, p.Run("ADD"), 11, "default/web", "cleatd")
	expect.Refused(t, p.Run("STATUS"), 50, "cleatd")
	wantClean(n, p.MustRun("DEL"))
}

func TestWhatADelegateIsGiven(t *testing.T) {
	n := newNode(t)
	const wants = `"capabilities":{"portMappings":true,"dns":true,"cgroupPath":true,"mac":true}`
	addSpy(n, "one", "")
	addSpy(n, "two", "")
	p := n.NewPod("p", listAt("1.1.0", "multi", `{"type":"multus",`+wants+`,"delegates":[
		{"cniVersion":"1.0.0","name":"a","type":"one",`+wants+`},{"cniVersion":"0.4.0","name":"b","type":"two",`+wants+`}]}`)).SandboxOf("default", "web", "")
	p.Call.Args += ";EXTRA=1"
	p.Call.Runtime = `{"portMappings":[{"hostPort":1}],"dns":{"servers":["192.0.2.53"]},"cgroupPath":"/pod","mac":"02:00:00:00:00:01"}`
	p.MustRun("ADD")
	p.Network, p.Call.Args, p.Call.Runtime = multus(), "", ""
	wantClean(n, p.MustRun("DEL"))
	for _, verb := range []string{"ADD", "DEL"} {
		expect.Equal(t, verb, inputOf(n, "one", verb, ".runtimeConfig | keys"), `["cgroupPath","dns","mac","portMappings"]`)
		expect.Equal(t, verb, inputOf(n, "two", verb, "[.name, .cniVersion, (.runtimeConfig | keys)]"), `["b","0.4.0",["cgroupPath","dns"]]`)
		expect.Contains(t, n.Sh("cat /run/spy/two.%s.env", verb), "IgnoreUnknown=true", "K8S_POD_NAME=web", "K8S_POD_INFRA_CONTAINER_ID=p", "EXTRA=1", "CNI_IFNAME=net1", "CNI_NETNS="+p.Path)
	}
}

func TestDefaultRoute(t *testing.T) {
	n := warmUp(newNode(t))
	api := setUpCluster(n, map[string]string{"lan": list("lan", plugin("macvlan", onUplink))})
	network := delegating(list("primary", plugin("ptp", dualStack)))
	for _, gateways := range []string{`["192.0.2.2"]`, `[]`} {
		api.annotate(`[{"name":"lan","default-route":` + gateways + `}]`)
		p := n.NewPod("p", network).SandboxOf("default", "web", "").MustRun("ADD", "CHECK")
		expect.Equal(t, "IPv4", p.Sh("ip route show default"), "default via 192.0.2.2 dev net1")
		expect.Contains(t, p.Sh("ip -6 route show default"), "via fd01::1 dev eth0")
		expect.Contains(t, string(p.Result.Raw), "::/0", "!0.0.0.0/0")
		p.MustRun("DEL").Destroy()
	}
	api.annotate(`[{"name":"lan","default-route":["198.51.100.1"]}]`)
	p := n.NewPod("p", network).SandboxOf("default", "web", "")
	expect.Refused(t, p.Run("ADD"), 7, "default-route", "198.51.100.1")
	wantClean(n, p)
}
