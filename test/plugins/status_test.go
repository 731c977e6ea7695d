package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func status(h *nettest.Host, objects ...string) error {
	_, err := h.Chain("STATUS", chainAt("1.1.0", objects...), nettest.Call{})
	return err
}

func TestStatusOfAFullRange(t *testing.T) {
	t.Parallel()
	const tiny = `"ipam":{"type":"host-local","subnet":"10.1.0.0/30"}`
	for kind, keys := range map[string]string{"bridge": tiny + `,"ipMasq":true`, "ptp": tiny, "host-local": tiny, "cleat": `"subnets":["10.1.0.0/30"]`} {
		t.Run(kind, func(t *testing.T) {
			h, c := newHost(t)
			objects := []string{plugin(kind, keys), plugin("portmap"), plugin("bandwidth"), plugin("firewall"), plugin("tuning"), plugin("loopback")}
			conf := chainAt("1.1.0", objects...)
			h.Add(conf, c.Call())
			expect.Equal(t, "STATUS", status(h, objects...), nil)
			_, err := h.Chain("ADD", conf, h.NewContainer("c2").Call())
			expect.Refused(t, err, 11, "no IP addresses available")
		})
	}
}

func TestStatusSeesWhatIsInTheBridgesWay(t *testing.T) {
	h, _ := newHost(t)
	h.Sh("ip tuntap add tap0 mode tap; ip link add cni0 type bridge; ip addr add 10.9.0.1/24 dev cni0")
	for object, text := range map[string]string{
		plugin("bridge", `"bridge":"tap0"`):                          "not a bridge",
		plugin("cleat", `"bridge":"tap0","subnets":["10.1.0.0/24"]`): "not a bridge",
		plugin("bridge", isGateway, ipv4):                            "forceAddress",
		plugin("bridge", isGateway, ipv4, `"forceAddress":true`):     "",
		plugin("bridge", ipv4):                                       "",
	} {
		if err := status(h, object); text != "" {
			expect.Refused(t, err, 50, text)
		} else if err != nil {
			t.Errorf("%s: %v", object, err)
		}
		h.Sh("rm -rf /var/lib/cni") // The node has never been ready.
	}
	facts{"ip -brief -4 addr show cni0": " 10.9.0.1/24$"}.holdIn(t, h.Namespace)
}

// flaky is a third party that is ready while /run/up exists, and notes each call.
const flaky = `echo >>/run/calls; [ -e /run/up ] || { echo '{"code":50,"msg":"the daemon is away"}'; exit 1; }`

const writeSubnetFile = `mkdir -p /run/flannel
	printf 'FLANNEL_NETWORK=10.0.0.0/8\nFLANNEL_SUBNET=10.1.0.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n' >/run/flannel/subnet.env`

func TestStatusFailsOnlyUntilTheNodeIsFirstReady(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct{ object, come, leave, why string }{
		"subnet.env":         {plugin("flannel"), writeSubnetFile, "rm -r /run/flannel", "subnet.env"},
		"corrupt subnet.env": {plugin("flannel"), writeSubnetFile, ": >/run/flannel/subnet.env", "subnet.env"},
		"master":             {plugin("macvlan", `"master":"eth7"`, ipv4), "ip link add eth7 type veth", "ip link del eth7", "eth7"},
		"IPAM":               {plugin("ptp", `"ipam":{"type":"flaky"}`), "touch /run/up", "rm /run/up", "the daemon is away"},
		"flannel's delegate": {
			plugin("flannel", `"delegate":{"type":"flaky"}`), writeSubnetFile + "; touch /run/up", "rm /run/up", "subnet.env",
		},
		"multus's delegate": {
			plugin("multus", `"delegates":[{"cniVersion":"1.1.0","name":"theirs","type":"flaky"}]`), "touch /run/up", "rm /run/up", "the daemon is away",
		},
		"readiness file": {
			plugin("multus", `"readinessindicatorfile":"/run/up","delegates":[{"cniVersion":"1.1.0","name":"lo","type":"loopback"}]`),
			"touch /run/up", "rm /run/up", "readinessindicatorfile",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := newHost(t)
			h.WithPlugins()
			h.Script("flaky", flaky)
			expect.Refused(t, status(h, row.object), 50, row.why)
			h.Sh("%s", row.come)
			expect.Equal(t, "once it has come", status(h, row.object), nil)
			h.Sh("%s; rm -rf /run/cleat /run/calls", row.leave)
			expect.Equal(t, "once it has left", status(h, row.object), nil)
			// One that hangs would hold the runtime up.
			facts{"ls /run/calls 2>/dev/null || echo none": "^none$"}.holdIn(t, h.Namespace)

			h.Reboot()
			expect.Refused(t, status(h, row.object), 50, row.why)
		})
	}
}

func TestStatusOfANewConfigurationOnAReadyNode(t *testing.T) {
	h, _ := newHost(t)
	h.Sh("%s", writeSubnetFile)
	expect.Equal(t, "the first", status(h, plugin("flannel")), nil)
	h.Sh("rm -r /run/flannel")
	expect.Equal(t, "a good one", status(h, plugin("flannel", `"delegate":{"hairpinMode":true}`)), nil)
	expect.Equal(t, "another type", statusOf(h, "renamed", plugin("cleat")), nil)
	expect.Refused(t, status(h, plugin("flannel", `"delegate":{"name":"x"}`)), 7, "delegate.name")
	expect.Refused(t, status(h, plugin("bridge", `"mtu":"big"`)), 6, "mtu")
	expect.Refused(t, status(h, plugin("multus", `"logOptions":{"maxSize":-1}`)), 7, "maxSize")
}

func statusOf(h *nettest.Host, network, object string) error {
	_, err := h.Chain("STATUS", `{"cniVersion":"1.1.0","name":"`+network+`","plugins":[`+object+`]}`, nettest.Call{})
	return err
}

func TestStatusWaitsForEachPluginOfAList(t *testing.T) {
	h, _ := newHost(t)
	for range 2 {
		expect.Refused(t, status(h, plugin("bridge", ipv4), plugin("firewall", `"backend":"firewalld"`)), 50, "firewalld")
	}
}

// No STATUS has succeeded yet after an upgrade, or a switch from other plugins.
func TestStatusTakesRunningContainersForReadiness(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*nettest.Host, *nettest.Container){
		"recorded": func(h *nettest.Host, c *nettest.Container) {
			h.Sh("ip link add eth7 up type veth")
			h.Add(chain(plugin("macvlan", `"master":"eth7"`)), c.Call())
		},
		"with all files gone": func(h *nettest.Host, c *nettest.Container) {
			h.Add(bridge(ipv4), c.Call())
			h.Sh("rm -r /var/lib/cni /run/cleat")
		},
		"in the runtime's cache": func(h *nettest.Host, c *nettest.Container) {
			h.Sh(`mkdir -p /var/lib/cni/results; echo '{"kind":"cniCacheV1","netns":"%s"}' >/var/lib/cni/results/theirs-c1-eth0`, c.Path)
		},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			start(h, c)
			expect.Equal(t, "with the container", status(h, plugin("flannel")), nil)
			c.Destroy()
			expect.Equal(t, "after it", status(h, plugin("flannel")), nil)
			h.Reboot()
			expect.Refused(t, status(h, plugin("flannel")), 50, "subnet.env")
		})
	}
}

// The first STATUS after an upgrade has no note to go by, and these files are no part of the configuration.
func TestStatusBesideADamagedFileOfTheNodes(t *testing.T) {
	h, c := newHost(t)
	h.Add(bridge(ipv4), c.Call())
	h.Sh("mkdir /run/flannel /var/lib/calico; touch /run/flannel/subnet.env /var/lib/calico/mtu")
	for file, object := range map[string]string{"subnet.env": plugin("flannel"), "calico/mtu": plugin("calico", ipv4)} {
		expect.Equal(t, "STATUS with an empty "+file, status(h, object), nil)
		_, err := h.Chain("ADD", chain(object), nettest.Call{ID: "c2", Netns: c.Path, IfName: "eth1"})
		expect.Refused(t, err, 11, file)
	}
}

func TestUninstallForgetsThatTheNodeWasReady(t *testing.T) {
	h, _ := newHost(t)
	expect.Equal(t, "STATUS", status(h, plugin("loopback")), nil)
	h.Cleat("uninstall --conf-dir /run/none --bin-dir /run/none")
	facts{"find /var/lib -path '*cleat*'": "^$"}.holdIn(t, h.Namespace)
}
