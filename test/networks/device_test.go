package networks

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const onWire = `"ipam":{"type":"host-local","subnet":"10.5.0.0/24"}`

// addDevice gives the node a link nic with some state to lose, and a machine at its far end.
func addDevice(n *nettest.Node) (describe func() string) {
	n.T.Helper()
	n.Sh(`ip link add nic address 02:00:00:00:00:aa mtu 1400 txqueuelen 77 type veth peer name far netns outside
		ip link set nic alias 'rack 4' allmulticast on up
		ip addr add 198.51.100.1/24 dev nic; ip addr add fd05::1/64 dev nic nodad; ip route add 203.0.113.0/24 via 198.51.100.2 metric 7`)
	n.Outside.Sh("ip addr add 10.5.0.1/24 dev far; ip link set far up")
	describe = func() string {
		return n.Sh(`ip -json link show nic | jq -c '.[0] | {address, mtu, txqlen, ifalias, flags: (.flags - ["LOWER_UP", "NO-CARRIER"])}'`)
	}
	n.Clean = stateOf(n)
	return describe
}

// fakeBus describes devices in sysfs as a driver would.
func fakeBus(n *nettest.Node) {
	n.T.Helper()
	n.Sh(`mount -t tmpfs tmpfs /sys; cd /sys
		mkdir -p devices/pci0/nic/net/nic bus/pci/devices/0000:3b:00.1/net/nic bus/pci/devices/0000:00:04.0/virtio2/net/nic bus/auxiliary/devices/mlx5_core.sf.4/net/nic
		mkdir -p bus/pci/devices/0000:3b:00.2 bus/pci/drivers/vfio-pci; ln -s ../../drivers/vfio-pci bus/pci/devices/0000:3b:00.2/driver`)
}

func TestHostDeviceComesBackAsItWas(t *testing.T) {
	t.Parallel()
	for name, r := range map[string]struct{ key, runtime string }{
		"device":     {key: `"device":"nic"`},
		"hwaddr":     {key: `"hwaddr":"02:00:00:00:00:AA"`},
		"kernelpath": {key: `"kernelpath":"/sys/devices/pci0/nic"`},
		"pciBusID":   {key: `"pciBusID":"0000:3B:00.1"`},
		"virtio":     {key: `"pciBusID":"0000:00:04.0"`},
		"deviceID":   {key: `"pciBusID":"0000:3b:00.2"`, runtime: `{"deviceID":"0000:3b:00.1"}`},
		"auxiliary":  {key: `"device":""`, runtime: `{"deviceID":"mlx5_core.sf.4"}`},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			describe := addDevice(n)
			before := describe()
			fakeBus(n)
			p := n.NewPod("p", list("wire", fmt.Sprintf(`{"type":"host-device","capabilities":{"deviceID":true},%s,%s}`, r.key, onWire)))
			p.Call.Runtime = r.runtime
			p.MustRun("ADD", "CHECK", "ADD", "CHECK")
			n.Outside.Reaches("p", p.Result.Addr(0), 80)
			expect.Contains(t, n.Cleat("inspect p"), "the host's nic")
			p.Sh("ip link set eth0 address 02:00:00:00:00:bb mtu 1300 promisc on; ip link set eth0 down name mine")
			p.MustRun("DEL", "DEL")
			expect.Equal(t, "the device", describe(), before)
			wantClean(n, p)
		})
	}
}

func TestHostDeviceIsLentOnce(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	network := list("wire", plugin("host-device", `"device":"nic"`, onWire))
	first, second := n.NewPod("first", network).MustRun("ADD"), n.NewPod("second", network)
	expect.Refused(t, second.Run("ADD"), 7, "nic has been moved to", "first")
	second.MustRun("DEL")
	n.Outside.Reaches("first", first.Result.Addr(0), 80)
	first.MustRun("DEL")

	// Neither a full range nor a name that is taken keeps the device in the container.
	second.Network = list("wire", plugin("host-device", `"device":"nic"`, `"ipam":{"type":"broken"}`))
	n.Script("broken", `test $CNI_COMMAND = ADD || exit 0; `+refuse)
	expect.Refused(t, second.Run("ADD"), 11, "not now")
	wantClean(n, first, second)
	second.Sh("ip link add eth0 type veth peer name other")
	second.Network = network
	expect.Refused(t, second.Run("ADD"), 999, "already has an interface eth0")
	second.MustRun("DEL")
	expect.Equal(t, "links", second.Links(), "eth0 lo other")
	wantClean(n)
}

// The kernel gives back only physical devices, and this does as it would: under another name, and down.
func TestHostDeviceOfADeadContainer(t *testing.T) {
	t.Parallel()
	for _, next := range []string{"DEL", "ADD", "gc"} {
		t.Run(next, func(t *testing.T) {
			n := newNode(t)
			describe := addDevice(n)
			before := describe()
			network := list("wire", plugin("host-device", `"hwaddr":"02:00:00:00:00:aa"`, onWire))
			p := n.NewPod("p", network).MustRun("ADD")
			p.Sh("ip link set eth0 netns %s name dev7", n.Path())
			n.Kill(p.Container)
			switch next {
			case "DEL":
				p.MustRun("DEL")
			case "ADD":
				n.NewPod("next", network).MustRun("ADD", "DEL")
			default:
				n.Cleat("gc")
			}
			expect.Equal(t, "the device", describe(), before)
			wantClean(n)
		})
	}
}

func TestHostDeviceOutOfReachKeepsItsAddress(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	p := n.NewPod("p", list("wire", plugin("host-device", `"device":"nic"`, onWire))).MustRun("ADD")
	n.End(p.Container, func() {
		p.Unpin()
		p.MustRun("DEL")
		expect.Equal(t, "leases", n.Leases("wire"), []string{"10.5.0.2"})
		p.Release()
	})
	n.Cleat("gc")
	expect.Equal(t, "leases", n.Leases("wire"), []string{})
	expect.Equal(t, "attachments", n.States(), map[string]string{})
}

func TestHostDeviceWhoseNameIsTaken(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	p := n.NewPod("p", list("wire", plugin("host-device", `"device":"nic"`))).MustRun("ADD")
	n.Sh("ip link add nic type bridge")
	p.MustRun("DEL")
	expect.Contains(t, n.Sh("ip link show nic; ip -oneline link | grep 02:00:00:00:00:aa"), "sub", "rack 4")
	expect.Contains(t, n.Events("warning")[0].Detail, "nic is back on the host", "cannot have its name")
}

func TestHostDeviceSwitchesEitherWay(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	own := n.BinDir
	for _, dirs := range [][2]string{{reference, own}, {own, reference}} {
		p := n.NewPod("p", list("wire", plugin("host-device", `"device":"nic"`, onWire)))
		n.BinDir = dirs[0]
		p.MustRun("ADD")
		n.BinDir = dirs[1]
		p.MustRun("DEL")
		expect.Equal(t, "links", p.Links(), "lo")
		expect.Contains(t, n.Sh("ip link show nic"), "02:00:00:00:00:aa")
		expect.Equal(t, "leases", n.Leases("wire"), []string{})
		p.Destroy()
	}
}

func TestHostDeviceInUserSpace(t *testing.T) {
	n := newNode(t)
	fakeBus(n)
	p := n.NewPod("p", list("wire", plugin("host-device", `"pciBusID":"0000:3b:00.2"`, onWire))).MustRun("ADD", "CHECK")
	expect.Equal(t, "links", p.Links(), "lo")
	expect.Equal(t, "address", p.Result.Addr(0), "10.5.0.2")
	expect.Equal(t, "MAC address", p.Result.Interfaces[0].Mac, "")
	p.MustRun("DEL")
	wantClean(n, p)
}

func TestTap(t *testing.T) {
	t.Parallel()
	for name, label := range map[string]string{"plain": `"selinuxContext":""`, "labelled": `"selinuxContext":"system_u:system_r:container_t:s0"`} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			// With this file there, the tap is made by ip under the label. A kernel with no policy takes any.
			n.Sh("mount -t tmpfs tmpfs /sys/fs; mkdir /sys/fs/selinux; if grep -qa ^kernel /proc/self/attr/current; then touch /sys/fs/selinux/enforce; fi")
			p := n.NewPod("p", list("vm", plugin("tap", label, `"mtu":1400,"mac":"02:00:00:00:00:01","multiQueue":true,"owner":107,"group":0,"bridge":"br"`, fixed)))
			expect.Refused(t, p.Run("ADD"), 7, "bridge: the container has no link br")
			p.Sh("ip link add name br type bridge")
			p.MustRun("ADD", "CHECK")
			expect.Contains(t, p.Sh("ip -details -Numeric addr show eth0; ip route"),
				"type tap", "multi_queue", "persist on", "user ", "group root", "mtu 1400", "master br", "02:00:00:00:00:01", "192.0.2.10/24", "2001:db8::10/64", "10.7.0.0/16 via 192.0.2.7")
			p.Sh("ip link set eth0 nomaster")
			expect.Refused(t, p.Run("CHECK"), 999, "not a port of bridge br")
			p.MustRun("DEL", "DEL").Sh("ip link del dev br; ip tuntap add eth0 mode tap")
			p.Network = list("vm", plugin("tap", label))
			expect.Refused(t, p.Run("ADD"), 999, "already has an interface eth0")
			p.MustRun("DEL").Sh("ip link del eth0")
			wantClean(n, p)
		})
	}
}

func TestMasterBySubnet(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	n.Sh("ip link add shim link nic type macvlan; ip addr add 198.51.100.9/32 dev shim")
	for _, subnet := range []string{"198.51.100.0/24", "fd05::/16"} {
		p := n.NewPod("p", list("wire", plugin("macvlan", `"masterSubnet":"`+subnet+`"`, onWire))).MustRun("ADD", "CHECK")
		n.Outside.Reaches("p", p.Result.Addr(0), 80)
		p.MustRun("DEL").Destroy()
	}
	expect.Refused(t, n.NewPod("a", list("wire", plugin("macvlan", `"masterSubnet":"192.0.0.0/4"`))).Run("ADD"), 7, "nic and uplink")
	expect.Refused(t, n.NewPod("b", list("wire", plugin("macvlan", `"masterSubnet":"127.0.0.0/8"`))).Run("ADD"), 7, "no Ethernet link")
}

func TestLinkRefusals(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", "")
	for keys, words := range map[string]string{
		`macvlan "master":"uplink","masterSubnet":"192.0.2.0/24"`: "masterSubnet: it cannot go with master",
		`macvlan "masterSubnet":"192.0.2.1"`:                      "masterSubnet: ",
		`ipvlan "mode":"l4"`:                                      "is not l2, l3 or l3s",
		`ipvlan "master":"uplink"`:                                "ipam: it is missing",
		`vlan "vlanId":5`:                                         "master: it is missing",
		`vlan "master":"uplink","vlanId":4095`:                    "vlanId: 4095",
		`vlan "master":"uplink","mtu":9000,` + onWire:             "more than the 1500 of the master",
		`dummy "dns":{}`:                                          "ipam: it is missing",
		`tap "owner":4294967295`:                                  "owner: ",
		`tap "bridge":"lo"`:                                       "not a bridge",
		`host-device "dns":{}`:                                    "device: it is missing",
		`host-device "device":"gone"`:                             `no link for "gone"`,
		`host-device "device":"lo"`:                               "Linux keeps lo",
		`host-device "hwaddr":"02"`:                               "hwaddr: ",
		`host-device "kernelpath":"/sys/devices/../class/net"`:    "not a path under /sys/devices",
		`host-device "pciBusID":"../../../devices"`:               "not a bus address",
		`sbr "gateways":["192.0.2.1","192.0.2.2"]`:                "gateways[1]: ",
		`sbr "table":0`:                                           "table: ",
		`sbr "dns":{}`:                                            "prevResult: it is missing",
		`vrf "table":5`:                                           "vrfname: it is missing",
		`bridge "bridge":"longlonglong","vlan":100,"isGateway":true,` + onWire: "shorten the bridge's name",
	} {
		kind, keys, _ := strings.Cut(keys, " ")
		p.Network = list("bad", plugin(kind, keys))
		expect.Refused(t, p.Run("ADD"), 7, words)
		p.MustRun("DEL")
	}
	expect.Contains(t, n.Sh("ip link show lo"), "!alias")
	wantClean(n, p)
}

// Which of these a kernel has is its own affair. Where ip cannot make one, Cleat must say what is missing.
func TestMissingModuleIsNamed(t *testing.T) {
	n := newNode(t)
	for i, r := range []struct{ probe, plugins, module string }{
		{"link uplink type ipvlan", plugin("ipvlan", onWire), "module ipvlan"},
		{"link uplink type vlan id 5", plugin("vlan", `"master":"uplink","vlanId":5`, onWire), "module 8021q"},
		{"type dummy", plugin("dummy", onWire), "module dummy"},
		{"type vrf table 5", plugin("ptp", onWire) + "," + plugin("vrf", `"vrfname":"blue"`), "module vrf"},
		{"type bridge vlan_filtering 1", plugin("bridge", `"vlan":5`), "CONFIG_BRIDGE_VLAN_FILTERING"},
	} {
		p := n.NewPod(fmt.Sprint("p", i), list("net", r.plugins))
		if _, err := n.Try("ip link add probe " + r.probe + " && ip link del probe"); err == nil {
			p.MustRun("ADD")
		} else {
			expect.Refused(t, p.Run("ADD"), 2, r.module)
		}
		expect.Equal(t, "links", p.MustRun("DEL").Links(), "lo")
	}
	expect.Equal(t, "leases", n.Leases("net"), []string{})
}
