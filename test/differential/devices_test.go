package differential

// spare gives the host a link "spare" to lend, and a sysfs in which that is a PCI device.
const spare = `ip link add spare address ` + macD + ` type veth peer name far netns outside; ip -n outside link set far up
	mount -t tmpfs sysfs /sys; mkdir -p /sys/devices/pci0/nic/net/spare /sys/bus/pci/devices /sys/bus/pci/drivers/nic /sys/bus/pci/drivers/vfio-pci
	ln -s /sys/devices/pci0/nic /sys/bus/pci/devices/0000:3b:00.1; ln -s /sys/bus/pci/drivers/nic /sys/devices/pci0/nic/driver
	mkdir /sys/bus/pci/devices/0000:3b:00.2; ln -s /sys/bus/pci/drivers/vfio-pci /sys/bus/pci/devices/0000:3b:00.2/driver
	`

var moved = facts{"container link eth0 address": macD, "host link spare": absent}

var hostDeviceCases = []scenario{
	{name: "host-device", setup: spare, plugins: one("host-device", `"device":"spare"`, routed4, dns), want: moved},
	{name: "host-device that was in use", setup: spare + "ip link set spare up alias mine; ip addr add 10.7.0.1/24 dev spare", plugins: one("host-device", `"device":"spare"`), want: moved},
	{name: "host-device hwaddr", setup: spare, plugins: one("host-device", `"hwaddr":"`+macD+`"`, ipv6), want: moved},
	{name: "host-device kernelpath", setup: spare, plugins: one("host-device", `"kernelpath":"/sys/devices/pci0/nic"`), want: moved},
	{name: "host-device pciBusID", setup: spare, plugins: one("host-device", `"pciBusID":"0000:3b:00.1"`, ipv4), want: moved},
	{name: "host-device deviceID", setup: spare, runtime: `{"deviceID":"0000:3b:00.1"}`, plugins: one("host-device", `"pciBusID":"0000:3b:00.2"`, ipv4), want: moved},
	{name: "host-device in user space", setup: spare, plugins: one("host-device", `"pciBusID":"0000:3b:00.2"`, ipv4), want: facts{"container link eth0": absent}},
	{name: "host-device DPDKMode", setup: spare, plugins: one("host-device", `"device":"spare"`, `"DPDKMode":true`, ipv4), want: facts{"host link spare": present}},
	{name: "host-device that is not there", plugins: one("host-device", `"device":"eth9"`), refused: true},
}

var sbrCases = []scenario{
	{name: "sbr", plugins: behindBridge("sbr"), traffic: true, want: facts{"container route4 100 default eth0 gateway": "10.1.0.1", "tcp outside to container": "c sees 192.0.2.2"}},
	{name: "sbr with two families", plugins: []string{plugin("macvlan", dualStack), plugin("sbr")}, want: facts{"container route6 101 default eth0 gateway": "fd01::1"}},
	{name: "sbr beside a rule", setup: "ip -n c rule add from 10.7.0.1 table 100", plugins: []string{plugin("ptp", routed4), plugin("sbr")}, want: facts{"container route4 101 default eth0": present}},
	{name: "sbr with no address", plugins: []string{plugin("bridge"), plugin("sbr")}, refused: true},
}

const vlanMaster = `"master":"uplink"`

// inGuest needs what only the kernel of `make test-vm` is sure to have.
var inGuest = []scenario{
	{name: "ipvlan", plugins: one("ipvlan", routed4, dns), want: facts{"container link eth0 linkinfo info_data mode": "l2"}},
	{name: "ipvlan l3", plugins: one("ipvlan", vlanMaster, `"mode":"l3"`, `"mtu":1400`, dualStack), want: facts{"container link eth0 mtu": "1400"}},
	{name: "ipvlan l3s", plugins: one("ipvlan", vlanMaster, `"mode":"l3s"`, ipv4), theirs: []string{"host-local"}},
	{name: "vlan", plugins: one("vlan", vlanMaster, `"vlanId":7`, `"mtu":1400`, routed4, dns), want: facts{"container link eth0 linkinfo info_data id": "7"}},
	{name: "vlan out of range", plugins: one("vlan", vlanMaster, `"vlanId":4095`, ipv4), refused: true},
	{name: "bridge vlan", plugins: one("bridge", `"vlan":7`, `"preserveDefaultVlan":true`, ipv4), want: facts{"host port <veth> vlans 1 vlan": "7"}},
	{name: "bridge vlan with a gateway", plugins: one("bridge", `"vlan":7`, isGateway, ipv4), want: facts{"host address cni0.7 10.1.0.1": present}},
	{name: "vrf", plugins: []string{plugin("macvlan", routed4), plugin("vrf", `"vrfname":"blue"`)}, want: facts{"container link eth0 master": "blue"}},
	{name: "vrf table", plugins: []string{plugin("macvlan", ipv4), plugin("vrf", `"vrfname":"blue"`, `"table":77`)}, theirs: []string{"macvlan"},
		want: facts{"container link blue linkinfo info_data table": "77"}},
}
