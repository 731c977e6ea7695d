package runtimes

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

type object = map[string]any

// driver is a host on which Cleat is called as Podman 5 and netavark call it.
type driver struct{ *host }

func newDriver(t *testing.T) driver {
	t.Parallel()
	d := driver{newHost(t)}
	d.Sh("mkdir -p /etc/containers/networks; mount -t tmpfs tmpfs /etc/containers/networks")
	d.outside.Serve("outside", 80)
	return d
}

// call returns the answer, or the message of a refusal.
func (d driver) call(input any, args ...string) (answer object, refusal string) {
	d.t.Helper()
	text, isText := input.(string)
	if !isText {
		data, _ := json.Marshal(input)
		text = string(data)
	}
	cmd := exec.Command("/opt/cni/bin/cleat", args...)
	cmd.Stdin = strings.NewReader(text)
	var out []byte
	err := d.Do(func() (err error) { out, err = cmd.Output(); return err })
	if len(out) > 0 && json.Unmarshal(out, &answer) != nil {
		d.t.Fatalf("%v answers %q (%v)", args, out, err)
	}
	refusal, _ = answer["error"].(string)
	if _, failed := errors.AsType[*exec.ExitError](err); failed != (refusal != "") || err != nil && !failed {
		d.t.Fatalf("%v answers %q, and ends with %v", args, out, err)
	}
	return answer, refusal
}

func (d driver) must(input any, args ...string) object {
	d.t.Helper()
	answer, refusal := d.call(input, args...)
	if refusal != "" {
		d.t.Fatalf("%v: %s", args, refusal)
	}
	return answer
}

func (d driver) refuses(mention string, input any, args ...string) {
	d.t.Helper()
	if _, refusal := d.call(input, args...); !strings.Contains(refusal, mention) {
		d.t.Errorf("%v with %v: got the error %q, want one with %q", args, input, refusal, mention)
	}
}

func with(base, over object) object {
	base = maps.Clone(base)
	maps.Copy(base, over)
	return base
}

func request(name string, fields object) object {
	return with(object{"name": name, "id": fmt.Sprintf("%064x", name), "driver": "cleat", "dns_enabled": true, "internal": false, "ipv6_enabled": false}, fields)
}

func subnets(all ...string) (list []object) {
	for _, subnet := range all {
		list = append(list, object{"subnet": subnet})
	}
	return list
}

// create also saves the network, as Podman does.
func (d driver) create(name string, fields object) object {
	d.t.Helper()
	network := d.must(request(name, fields), "create")
	data, _ := json.Marshal(network)
	d.writeFile("/etc/containers/networks/"+name+".json", string(data))
	return network
}

func subnetOf(network object, i int) netip.Prefix {
	return netip.MustParsePrefix(network["subnets"].([]any)[i].(object)["subnet"].(string))
}

func setupOf(c *nettest.Container, network, options object, ports ...object) object {
	return object{
		"container_id": c.ID, "container_name": c.ID + "-name", "network": network, "port_mappings": ports,
		"network_options": with(object{"interface_name": "eth0"}, options),
	}
}

func TestNetavarkCreate(t *testing.T) {
	d := newDriver(t)
	if info := d.must("", "info"); info["api_version"] != "1.0.0" || info["version"] == "" {
		t.Errorf("info answers %v", info)
	}
	before := d.Snapshot()
	given := d.create("given", object{"subnets": subnets("10.5.0.0/24", "fd00:5::/64"), "labels": object{"a": "b"}, "unheard_of": 1.0})
	d.same("the network", request("given", object{
		"subnets":           []any{object{"subnet": "10.5.0.0/24", "gateway": "10.5.0.1"}, object{"subnet": "fd00:5::/64", "gateway": "fd00:5::1"}},
		"network_interface": given["network_interface"], "ipv6_enabled": true, "dns_enabled": false,
		"ipam_options": object{"driver": "host-local"}, "labels": object{"a": "b"}, "unheard_of": 1.0,
	}), given)
	d.Unchanged(before)

	// The same ID has the same first choice, which a network and then a route take away.
	first := d.create("first", object{"id": "same", "ipv6_enabled": true})
	second := d.must(request("second", object{"id": "same"}), "create")
	d.Sh("ip route add %s dev uplink", subnetOf(second, 0))
	third := d.must(request("third", object{"id": "same"}), "create")
	if a, b, c := subnetOf(first, 0), subnetOf(second, 0), subnetOf(third, 0); a == b || a == c || b == c || !subnetOf(first, 1).Addr().IsPrivate() {
		t.Errorf("the subnets are not free: %v, %v, %v", first, second, third)
	}
	d.Sh("ip route add 10.0.0.0/8 dev uplink")
	d.refuses("--subnet", request("full", nil), "create")

	valid := request("bad", object{"subnets": subnets("10.6.0.0/24")})
	for mention, fields := range map[string]object{
		`"vlan" is not supported`: {"options": object{"vlan": "5"}},
		"mtu: 5 is not":           {"options": object{"mtu": "5"}},
		`"big" is not a whole`:    {"options": object{"mtu": "big"}},
		`isolate: "strict"`:       {"options": object{"isolate": "strict"}},
		"allowed_sources":         {"options": object{"allowed_sources": ""}},
		`"office"`:                {"options": object{"allowed_sources": "office"}},
		"--ipam-driver":           {"ipam_options": object{"driver": "dhcp"}},
		"--dns":                   {"network_dns_servers": []string{"192.0.2.53"}},
		"of network given":        {"subnets": subnets("10.5.0.0/16")},
		"of network podman":       {"subnets": subnets("10.88.1.0/24")},
		"on the link uplink":      {"subnets": subnets("192.0.2.128/25")},
		"--interface-name":        {"network_interface": given["network_interface"]},
		"bridge: ":                {"network_interface": "a name that is too long"},
		"--gateway":               {"subnets": []object{{"subnet": "10.6.0.0/24", "gateway": "10.7.0.1"}}},
		"too small":               {"subnets": subnets("10.6.0.0/31")},
		"--route":                 {"routes": []object{{"destination": "10.9.0.0/16", "gateway": "10.7.0.1"}}},
		"blackhole":               {"routes": []object{{"destination": "10.9.0.0/16", "route_type": "blackhole"}}},
		"name: ":                  {"name": "../up"},
		"internal: string":        {"internal": "yes"},
	} {
		d.refuses(mention, with(valid, fields), "create")
	}
	d.Sh("ip link add mine type bridge; ip addr add 10.6.0.1/24 dev mine")
	d.must(with(valid, object{"network_interface": "mine"}), "create")
	for _, input := range []string{"", "null", "[]", "{"} {
		for _, args := range [][]string{{"create"}, {"setup", "/run/netns/none"}, {"teardown", "/run/netns/none"}} {
			if _, refusal := d.call(input, args...); refusal == "" {
				t.Errorf("%v accepts %q", args, input)
			}
		}
	}
	d.refuses("one argument", valid, "setup")
}

func TestNetavarkSetupAndTeardown(t *testing.T) {
	d := newDriver(t)
	const mac = "02:00:00:00:00:77"
	network := d.create("web", object{
		"subnets": []object{{"subnet": "10.5.0.0/24", "gateway": "10.5.0.254"}, {"subnet": "fd00:5::/64"}},
		"routes":  []object{{"destination": "10.9.0.0/16", "gateway": "10.5.0.9", "metric": 7}},
		"options": object{"mtu": "1400", "metric": "50", "allowed_sources": "192.0.2.0/24,2001:db8::/64"},
	})
	a, b := d.NewContainer("a"), d.NewContainer("b")
	a.Serve("a", 85)
	input := setupOf(a, network, object{"static_ips": []string{"10.5.0.1", "fd00:5::7"}, "static_mac": mac, "aliases": []string{"x"}},
		object{"host_ip": "", "host_port": 9000, "container_port": 80, "protocol": "tcp,udp", "range": 10})
	d.same("the status", object{"interfaces": object{"eth0": object{"mac_address": mac, "subnets": []any{
		object{"ipnet": "10.5.0.1/24", "gateway": "10.5.0.254"}, object{"ipnet": "fd00:5::7/64", "gateway": "fd00:5::1"},
	}}}}, d.must(input, "setup", a.Path))
	d.same("the link", "1400 "+mac, a.Sh(`ip -oneline link show eth0 | sed -E 's/.* mtu ([0-9]+) .*ether ([^ ]+).*/\1 \2/'`))
	d.same("the routes", "default via 10.5.0.254 dev eth0 metric 50\n10.9.0.0/16 via 10.5.0.9 dev eth0 metric 7", a.Sh("ip route | sed -n '/via/s/ *$//p'"))
	for host, outside := range map[string]string{nettest.HostV4: nettest.OutsideV4, nettest.HostV6: nettest.OutsideV6} {
		d.outside.Reaches("a", host, 9005)
		if reply, err := d.outside.Fetch("udp", host, 9005, 10*time.Second); reply.Name != "a" {
			t.Errorf("UDP to %s: %v, %v", host, reply, err)
		}
		d.same("masquerade", host, a.Reaches("outside", outside, 80))
	}
	d.CannotReach("127.0.0.1", 9005)

	port := object{"host_ip": nettest.HostV4, "host_port": 9009, "container_port": 80, "protocol": "tcp", "range": 1}
	d.refuses("a-name", setupOf(b, network, nil, port), "setup", b.Path)
	d.refuses("10.5.0.1", setupOf(b, network, object{"static_ips": []string{"10.5.0.1"}}), "setup", b.Path)
	d.refuses("host_interface_name", setupOf(b, network, object{"options": object{"host_interface_name": "x"}}), "setup", b.Path)
	d.refuses("hostPortEnd", setupOf(b, network, nil, with(port, object{"range": 65535})), "setup", b.Path)

	// The first dies with no teardown, and that comes only after its port and its address have passed on.
	d.Kill(a)
	b.Serve("b", 80)
	successor := setupOf(b, network, object{"static_ips": []string{"10.5.0.1"}, "options": object{"allowed_sources": nettest.OutsideV4}}, port)
	d.must(successor, "setup", b.Path)
	d.same("the answer to teardown", object(nil), d.must(input, "teardown", a.Path))
	d.outside.Reaches("b", nettest.HostV4, 9009)
	d.CannotReach(nettest.HostV4, 9009)

	for range 2 {
		d.must(with(successor, object{"network": with(network, object{"subnets": "spoilt", "options": object{"mtu": "x"}})}), "teardown", "/run/netns/gone")
	}
	d.holdsOnly()
	d.same("the bridges", "", d.Sh("ip -brief link show type bridge"))
}

func TestNetavarkClosedNetworks(t *testing.T) {
	d := newDriver(t)
	attach := func(name string, fields object) (*nettest.Container, string) {
		network, c := d.create(name, fields), d.NewContainer(name)
		c.Serve(name, 80)
		d.must(setupOf(c, network, nil), "setup", c.Path)
		return c, subnetOf(network, 0).Addr().Next().Next().String()
	}
	inner, innerAddr := attach("inner", object{"internal": true})
	routeless, _ := attach("routeless", object{"options": object{"no_default_route": "1"}})
	left, _ := attach("left", object{"options": object{"isolate": "true"}})
	_, rightAddr := attach("right", object{"options": object{"isolate": "true"}})
	open, openAddr := attach("open", nil)

	d.same("default routes", "", inner.Sh("ip route show default")+routeless.Sh("ip route show default"))
	d.Reaches("inner", innerAddr, 80)
	open.CannotReach(innerAddr, 80)
	open.Reaches("right", rightAddr, 80)
	left.Reaches("open", openAddr, 80)
	left.CannotReach(rightAddr, 80)
}
