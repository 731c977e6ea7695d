package networks

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	primary   = listAt("1.1.0", "primary", plugin("ptp", leasing(1)), plugin("portmap"), plugin("bandwidth"))
	secondary = listAt("1.1.0", "secondary", plugin("macvlan", `"master":"uplink"`, `"ipam":{"type":"host-local","subnet":"198.51.100.0/24"}`), plugin("portmap"))
)

// warm gives the node what its networks share, and takes that for clean.
func (n *node) warm() *node {
	n.t.Helper()
	n.pod("warm", primary).wanting(1).must("ADD", "DEL").Destroy()
	n.Sh("rm /var/lib/cni/networks/primary/last_reserved_ip.0")
	n.clean = n.state()
	return n
}

func TestDelegates(t *testing.T) {
	n := newNode(t).warm()
	single := `{"cniVersion":"0.3.1","name":"single","type":"ptp","ipam":{"type":"host-local","subnet":"10.3.0.0/24"}}`
	p := n.pod("p", delegating(primary, secondary, single)).named("default", "web").wanting(8080).must("STATUS", "ADD", "CHECK")
	equal(t, "links", p.links(), "eth0 lo net1 net2")
	says(t, string(p.result.Raw), `"1.1.0"`, "10.1.0.2/24", "!net1")
	n.outside.Reaches("p", nettest.HostV4, 8080)
	n.outside.Sh("ip addr add 198.51.100.1/24 dev eth0")
	n.outside.Reaches("p", "198.51.100.2", 80)
	n.Reaches("p", "10.3.0.2", 80)

	p.must("ADD", "CHECK")
	equal(t, "leases after a repeat", n.Leases("primary"), []string{p.result.Addr(0)})
	p.Sh("ip addr flush dev net1")
	refused(t, p.try("CHECK"), 999, "secondary", "net1")
	p.network, p.call = multus(), nettest.Call{ID: "p", IfName: "eth0"}
	n.isClean(p.must("DEL", "DEL"))
}

func TestWaysToNameTheClusterNetwork(t *testing.T) {
	n := newNode(t).warm()
	n.PrivateEtc()
	n.write("/run/net.d/00-multus.conf", multusConf)
	n.write("/run/net.d/05-torn.conflist", `{"name":`)
	n.write("/run/net.d/10-primary.conflist", "\ufeff"+strings.ReplaceAll(primary, ",", ",\r\n"))
	n.write("/run/net.d/20-other.conf", `{"cniVersion":"0.4.0","name":"other","type":"ptp",`+leasing(2)+`}`)
	n.write("/etc/cni/multus/net.d/x.json", `{"cniVersion":"1.0.0","name":"third","type":"ptp",`+leasing(3)+`}`)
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
		p := n.pod("p", multus(keys)).must("STATUS", "ADD", "CHECK")
		says(t, p.result.Addr(0), subnet)
		equal(t, "links", p.links(), "eth0 lo")
		p.must("DEL").Destroy()
	}
	n.isClean()
}

func TestDefaultNetworks(t *testing.T) {
	n := newNode(t).warm()
	n.write("/run/net.d/1.conflist", primary)
	n.write("/run/net.d/2.conflist", secondary)
	const keys = `"confDir":"/run/net.d","clusterNetwork":"primary","defaultNetworks":["secondary","/run/net.d/2.conflist"]`
	for _, r := range []struct{ more, namespace, links string }{
		{"", "default", "eth0 lo net1 net2"}, {"", "kube-system", "eth0 lo"},
		{`,"systemNamespaces":["infra"]`, "infra", "eth0 lo"}, {`,"systemNamespaces":["infra"]`, "kube-system", "eth0 lo net1 net2"},
	} {
		p := n.pod("p", multus(keys+r.more)).named(r.namespace, "web").must("ADD")
		equal(t, fmt.Sprint(r), p.links(), r.links)
		p.must("DEL").Destroy()
	}
	n.isClean()
}

func TestBinDirComesFirst(t *testing.T) {
	n := newNode(t)
	n.spy("mine", reference+"/ptp")
	n.Sh("mkdir -p /opt/cni/bin /run/bin; cp %[1]s/mine /opt/cni/bin/ptp; mv %[1]s/mine /run/bin/macvlan", n.BinDir)
	for keys, kind := range map[string]string{`"logLevel":"error"`: "ptp", `"binDir":"/host/run/bin"`: "macvlan"} {
		p := n.pod(kind, multus(keys, `"delegates":[`+list("net", plugin(kind, leasing(1)))+`]`)).must("ADD")
		p.network = multus()
		n.isClean(p.must("DEL"))
		equal(t, keys, n.calls(), "ADD mine eth0,DEL mine eth0")
	}
}

func TestReadinessIndicator(t *testing.T) {
	n := newNode(t).warm()
	p := n.pod("p", multus(`"readinessindicatorfile":"/host/run/ready"`, `"delegates":[`+primary+`]`)).must("DEL")
	refused(t, p.try("STATUS"), 50, "readinessindicatorfile")
	added := make(chan error)
	go func() { added <- p.try("ADD") }()
	n.Sh("sleep 0.3")
	n.isClean(p)
	n.write("/run/ready", "")
	equal(t, "ADD", <-added, nil)
	p.must("STATUS")
	n.Sh("rm /run/ready")
	n.isClean(p.must("DEL"))
}

func TestAuxiliaryChain(t *testing.T) {
	n := newNode(t).warm()
	n.spy("vendor", "")
	n.write("/run/net.d/1.conflist", primary)
	n.write("/run/net.d/extra/1.conf", `{"type":"tuning","sysctl":{"net.ipv4.conf.IFNAME.arp_ignore":"2"}}`)
	n.write("/run/net.d/extra/2.conf", `{"type":"vendor"}`)
	for _, path := range []string{"/run/net.d/1.conflist", "/host/run/net.d/"} {
		p := n.pod("p", multus(`"auxiliaryCNIChainName":"extra","clusterNetwork":"`+path+`"`)).must("ADD", "CHECK")
		equal(t, "the sysctl", p.Sh("cat /proc/sys/net/ipv4/conf/eth0/arp_ignore"), "2")
		n.isClean(p.must("DEL"))
		equal(t, "calls", n.calls(), "ADD vendor eth0,CHECK vendor eth0,DEL vendor eth0")
		p.Destroy()
	}
}

func TestLogKeys(t *testing.T) {
	n := newNode(t).warm()
	logging := func(keys string) string {
		return multus(`"logFile":"/host/var/log/m/multus.log"`, keys, `"delegates":[`+primary+`]`)
	}
	stderr := func(network string) string {
		p := n.pod("p", network)
		defer p.Destroy()
		defer p.must("DEL")
		return n.Sh(`jq '.plugins[0] + {name, cniVersion}' <<'END' | CNI_COMMAND=ADD CNI_CONTAINERID=p CNI_IFNAME=eth0 CNI_NETNS=%s CNI_PATH=%s %[2]s/multus 2>&1 >/dev/null
%s
END`, p.Path, n.BinDir, network)
	}
	equal(t, "stderr", stderr(logging(`"logLevel":"error"`)), "")
	says(t, stderr(logging(`"logLevel":"Verbose"`)), "[verbose]", "Add eth0", "![debug]")
	equal(t, "stderr", stderr(logging(`"logLevel":"debug","logToStderr":false`)), "")
	says(t, n.Sh("cat /var/log/m/multus.log"), "[debug]", "DEL")

	n.Sh("touch /var/log/m/multus-2001-01-01T00-00-00.000.log.gz /var/log/m/multus-notes.log")
	for range 3 {
		n.Sh("truncate -s 1M /var/log/m/multus.log")
		stderr(logging(`"logLevel":"verbose","logOptions":{"maxSize":1,"maxBackups":2}`))
	}
	equal(t, "the logs", n.Sh("gzip -t /var/log/m/*.gz; ls /var/log/m | sed 's/-2.*log/-TIME/' | sort | xargs"), "multus-TIME.gz multus-TIME.gz multus-notes.log multus.log")
}

func TestDelegateWithTheHeadsName(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ptp", "ref-ptp", "macvlan"} {
		t.Run(kind, func(t *testing.T) {
			n := newNode(t).warm()
			n.spy("last", "")
			network := delegating(list("multi", plugin(kind, leasing(1)), plugin("portmap"), plugin("last")), secondary)
			p := n.pod("p", network).wanting(8080).must("ADD", "ADD")
			if equal(t, "links", p.links(), "eth0 lo net1"); kind != "ref-ptp" {
				p.must("CHECK")
			}
			n.gc(network, "p")
			equal(t, "links after GC", p.links(), "eth0 lo net1")
			n.isClean(p.must("DEL"))

			n.before("last", "ADD", refuse)
			refused(t, p.try("ADD"), 11, "not now")
			n.isClean(p)
		})
	}
}

func TestShimNeedsTheAgentForAPod(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", strings.Replace(delegating(primary), `"multus"`, `"multus-shim"`, 1)).named("default", "web")
	refused(t, p.try("ADD"), 11, "default/web", "cleatd")
	refused(t, p.try("STATUS"), 50, "cleatd")
	n.isClean(p.must("DEL"))
}

func TestWhatADelegateIsGiven(t *testing.T) {
	n := newNode(t)
	const wants = `"capabilities":{"portMappings":true,"dns":true,"cgroupPath":true,"mac":true}`
	n.spy("one", "")
	n.spy("two", "")
	p := n.pod("p", listAt("1.1.0", "multi", `{"type":"multus",`+wants+`,"delegates":[
		{"cniVersion":"1.0.0","name":"a","type":"one",`+wants+`},{"cniVersion":"0.4.0","name":"b","type":"two",`+wants+`}]}`)).named("default", "web")
	p.call.Args += ";EXTRA=1"
	p.call.Runtime = `{"portMappings":[{"hostPort":1}],"dns":{"servers":["192.0.2.53"]},"cgroupPath":"/pod","mac":"02:00:00:00:00:01"}`
	p.must("ADD")
	p.network, p.call.Args, p.call.Runtime = multus(), "", ""
	n.isClean(p.must("DEL"))
	for _, verb := range []string{"ADD", "DEL"} {
		equal(t, verb, n.given("one", verb, ".runtimeConfig | keys"), `["cgroupPath","dns","mac","portMappings"]`)
		equal(t, verb, n.given("two", verb, "[.name, .cniVersion, (.runtimeConfig | keys)]"), `["b","0.4.0",["cgroupPath","dns"]]`)
		says(t, n.Sh("cat /run/spy/two.%s.env", verb), "IgnoreUnknown=true", "K8S_POD_NAME=web", "K8S_POD_INFRA_CONTAINER_ID=p", "EXTRA=1", "CNI_IFNAME=net1", "CNI_NETNS="+p.Path)
	}
}

func TestDefaultRoute(t *testing.T) {
	n := newNode(t).warm()
	api := n.cluster(map[string]string{"lan": list("lan", plugin("macvlan", onUplink))})
	network := delegating(list("primary", plugin("ptp", dualStack)))
	for _, gateways := range []string{`["192.0.2.2"]`, `[]`} {
		api.wish(`[{"name":"lan","default-route":` + gateways + `}]`)
		p := n.pod("p", network).named("default", "web").must("ADD", "CHECK")
		equal(t, "IPv4", p.Sh("ip route show default"), "default via 192.0.2.2 dev net1")
		says(t, p.Sh("ip -6 route show default"), "via fd01::1 dev eth0")
		says(t, string(p.result.Raw), "::/0", "!0.0.0.0/0")
		p.must("DEL").Destroy()
	}
	api.wish(`[{"name":"lan","default-route":["198.51.100.1"]}]`)
	p := n.pod("p", network).named("default", "web")
	refused(t, p.try("ADD"), 7, "default-route", "198.51.100.1")
	n.isClean(p)
}
