package networks

import (
	"fmt"
	"strings"
	"testing"
)

const onWire = `"ipam":{"type":"host-local","subnet":"10.5.0.0/24"}`

// withDevice gives the node a link nic with some state to lose, and a machine at its far end.
func (n *node) withDevice() (portrait func() string) {
	n.t.Helper()
	n.Sh(`ip link add nic address 02:00:00:00:00:aa mtu 1400 txqueuelen 77 type veth peer name far netns outside
		ip link set nic alias 'rack 4' allmulticast on up
		ip addr add 198.51.100.1/24 dev nic; ip addr add fd05::1/64 dev nic nodad; ip route add 203.0.113.0/24 via 198.51.100.2 metric 7`)
	n.outside.Sh("ip addr add 10.5.0.1/24 dev far; ip link set far up")
	portrait = func() string {
		return n.Sh(`ip -json link show nic | jq -c '.[0] | {address, mtu, txqlen, ifalias, flags: (.flags - ["LOWER_UP", "NO-CARRIER"])}'`)
	}
	n.clean = n.state()
	return portrait
}

// fakeBus describes devices in sysfs as a driver would.
func (n *node) fakeBus() {
	n.t.Helper()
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
			portrait := n.withDevice()
			before := portrait()
			n.fakeBus()
			p := n.pod("p", list("wire", fmt.Sprintf(`{"type":"host-device","capabilities":{"deviceID":true},%s,%s}`, r.key, onWire)))
			p.call.Runtime = r.runtime
			p.must("ADD", "CHECK", "ADD", "CHECK")
			n.outside.Reaches("p", p.result.Addr(0), 80)
			says(t, n.Cleat("inspect p"), "the host's nic")
			p.Sh("ip link set eth0 address 02:00:00:00:00:bb mtu 1300 promisc on; ip link set eth0 down name mine")
			p.must("DEL", "DEL")
			equal(t, "the device", portrait(), before)
			n.isClean(p)
		})
	}
}

func TestHostDeviceIsLentOnce(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	network := list("wire", plugin("host-device", `"device":"nic"`, onWire))
	first, second := n.pod("first", network).must("ADD"), n.pod("second", network)
	refused(t, second.try("ADD"), 7, "nic has been moved to", "first")
	second.must("DEL")
	n.outside.Reaches("first", first.result.Addr(0), 80)
	first.must("DEL")

	// Neither a full range nor a name that is taken keeps the device in the container.
	second.network = list("wire", plugin("host-device", `"device":"nic"`, `"ipam":{"type":"broken"}`))
	n.Script("broken", `test $CNI_COMMAND = ADD || exit 0; `+refuse)
	refused(t, second.try("ADD"), 11, "not now")
	n.isClean(first, second)
	second.Sh("ip link add eth0 type veth peer name other")
	second.network = network
	refused(t, second.try("ADD"), 999, "already has an interface eth0")
	second.must("DEL")
	equal(t, "links", second.links(), "eth0 lo other")
	n.isClean()
}

// The kernel gives back only physical devices, and this does as it would: under another name, and down.
func TestHostDeviceOfADeadContainer(t *testing.T) {
	t.Parallel()
	for _, next := range []string{"DEL", "ADD", "gc"} {
		t.Run(next, func(t *testing.T) {
			n := newNode(t)
			portrait := n.withDevice()
			before := portrait()
			network := list("wire", plugin("host-device", `"hwaddr":"02:00:00:00:00:aa"`, onWire))
			p := n.pod("p", network).must("ADD")
			p.Sh("ip link set eth0 netns %s name dev7", n.Path())
			n.Kill(p.Container)
			switch next {
			case "DEL":
				p.must("DEL")
			case "ADD":
				n.pod("next", network).must("ADD", "DEL")
			default:
				n.Cleat("gc")
			}
			equal(t, "the device", portrait(), before)
			n.isClean()
		})
	}
}

func TestHostDeviceOutOfReachKeepsItsAddress(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	p := n.pod("p", list("wire", plugin("host-device", `"device":"nic"`, onWire))).must("ADD")
	n.End(p.Container, func() {
		p.Unpin()
		p.must("DEL")
		equal(t, "leases", n.Leases("wire"), []string{"10.5.0.2"})
		p.Release()
	})
	n.Cleat("gc")
	equal(t, "leases", n.Leases("wire"), []string{})
	equal(t, "attachments", n.States(), map[string]string{})
}

func TestHostDeviceWhoseNameIsTaken(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	p := n.pod("p", list("wire", plugin("host-device", `"device":"nic"`))).must("ADD")
	n.Sh("ip link add nic type bridge")
	p.must("DEL")
	says(t, n.Sh("ip link show nic; ip -oneline link | grep 02:00:00:00:00:aa"), "sub", "rack 4")
	says(t, n.Events("warning")[0].Detail, "nic is back on the host", "cannot have its name")
}

func TestHostDeviceSwitchesEitherWay(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	own := n.BinDir
	for _, dirs := range [][2]string{{reference, own}, {own, reference}} {
		p := n.pod("p", list("wire", plugin("host-device", `"device":"nic"`, onWire)))
		n.BinDir = dirs[0]
		p.must("ADD")
		n.BinDir = dirs[1]
		p.must("DEL")
		equal(t, "links", p.links(), "lo")
		says(t, n.Sh("ip link show nic"), "02:00:00:00:00:aa")
		equal(t, "leases", n.Leases("wire"), []string{})
		p.Destroy()
	}
}

func TestHostDeviceInUserSpace(t *testing.T) {
	n := newNode(t)
	n.fakeBus()
	p := n.pod("p", list("wire", plugin("host-device", `"pciBusID":"0000:3b:00.2"`, onWire))).must("ADD", "CHECK")
	equal(t, "links", p.links(), "lo")
	equal(t, "address", p.result.Addr(0), "10.5.0.2")
	equal(t, "MAC address", p.result.Interfaces[0].Mac, "")
	p.must("DEL")
	n.isClean(p)
}

func TestTap(t *testing.T) {
	t.Parallel()
	for name, label := range map[string]string{"plain": `"selinuxContext":""`, "labelled": `"selinuxContext":"system_u:system_r:container_t:s0"`} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			// With this file there, the tap is made by ip under the label. A kernel with no policy takes any.
			n.Sh("mount -t tmpfs tmpfs /sys/fs; mkdir /sys/fs/selinux; if grep -qa ^kernel /proc/self/attr/current; then touch /sys/fs/selinux/enforce; fi")
			p := n.pod("p", list("vm", plugin("tap", label, `"mtu":1400,"mac":"02:00:00:00:00:01","multiQueue":true,"owner":107,"group":0,"bridge":"br"`, fixed)))
			refused(t, p.try("ADD"), 7, "bridge: the container has no link br")
			p.Sh("ip link add name br type bridge")
			p.must("ADD", "CHECK")
			says(t, p.Sh("ip -details -Numeric addr show eth0; ip route"),
				"type tap", "multi_queue", "persist on", "user ", "group root", "mtu 1400", "master br", "02:00:00:00:00:01", "192.0.2.10/24", "2001:db8::10/64", "10.7.0.0/16 via 192.0.2.7")
			p.Sh("ip link set eth0 nomaster")
			refused(t, p.try("CHECK"), 999, "not a port of bridge br")
			p.must("DEL", "DEL").Sh("ip link del dev br; ip tuntap add eth0 mode tap")
			p.network = list("vm", plugin("tap", label))
			refused(t, p.try("ADD"), 999, "already has an interface eth0")
			p.must("DEL").Sh("ip link del eth0")
			n.isClean(p)
		})
	}
}

func TestMasterBySubnet(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	n.Sh("ip link add shim link nic type macvlan; ip addr add 198.51.100.9/32 dev shim")
	for _, subnet := range []string{"198.51.100.0/24", "fd05::/16"} {
		p := n.pod("p", list("wire", plugin("macvlan", `"masterSubnet":"`+subnet+`"`, onWire))).must("ADD", "CHECK")
		n.outside.Reaches("p", p.result.Addr(0), 80)
		p.must("DEL").Destroy()
	}
	refused(t, n.pod("a", list("wire", plugin("macvlan", `"masterSubnet":"192.0.0.0/4"`))).try("ADD"), 7, "nic and uplink")
	refused(t, n.pod("b", list("wire", plugin("macvlan", `"masterSubnet":"127.0.0.0/8"`))).try("ADD"), 7, "no Ethernet link")
}

func TestLinkRefusals(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", "")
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
		p.network = list("bad", plugin(kind, keys))
		refused(t, p.try("ADD"), 7, words)
		p.must("DEL")
	}
	says(t, n.Sh("ip link show lo"), "!alias")
	n.isClean(p)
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
		p := n.pod(fmt.Sprint("p", i), list("net", r.plugins))
		if _, err := n.Try("ip link add probe " + r.probe + " && ip link del probe"); err == nil {
			p.must("ADD")
		} else {
			refused(t, p.try("ADD"), 2, r.module)
		}
		equal(t, "links", p.must("DEL").links(), "lo")
	}
	equal(t, "leases", n.Leases("net"), []string{})
}
