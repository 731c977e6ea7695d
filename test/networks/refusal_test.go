package networks

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestBadInputLeavesNothing(t *testing.T) {
	n := warmUp(newNode(t))
	replaceCalico(n)
	n.WriteFile("/run/net.d/corrupt.conflist", `{"name":"corrupt","plugins":[`)
	n.WriteFile("/run/net.d/loop.conf", multusConf)
	n.WriteFile("/run/primary.conflist", primary)
	alone := func(kind string, keys ...string) string { return list("net", plugin(kind, keys...)) }
	static := func(keys string) string { return alone("macvlan", `"ipam":{"type":"static"`+keys+`}`) }
	p := n.NewPod("p", "")
	for _, r := range []struct {
		network string
		code    int
		words   []string
	}{
		{alone("macvlan", `"mode":"source"`), 7, []string{"mode", "source"}},
		{alone("macvlan", `"master":"eth7"`), 7, []string{"master", "eth7"}},
		{alone("macvlan", `"master":"a/b"`), 7, []string{"master"}},
		{alone("macvlan", `"master":"lo"`, onUplink), 999, []string{"lo", "Ethernet"}},
		{alone("macvlan", `"linkInContainer":true`), 7, []string{"master", "default route"}},
		{alone("macvlan", `"mtu":9000`), 7, []string{"mtu", "1500", "uplink"}},
		{alone("macvlan", `"mtu":1000`, fixed), 7, []string{"mtu", "IPv6"}},
		{alone("macvlan", `"mtu":"1400"`), 6, []string{"mtu", "whole number"}},
		{alone("macvlan", `"mac":"01:00:00:00:00:01"`), 7, []string{"mac"}},
		{alone("macvlan", `"bcqueuelen":-1`), 6, []string{"bcqueuelen"}},
		{alone("ptp"), 7, []string{"ipam", "missing"}},
		{alone("ptp", leasing(1), `"mtu":-1`), 7, []string{"mtu"}},
		{alone("ptp", `"ipam":{"type":"ref-host-local","subnet":"10.1.0.0/24"}`, `"mtu":-1`), 7, []string{"mtu"}},
		{alone("ptp", leasing(1), `"ipMasq":true,"ipMasqBackend":"pf"`), 7, []string{"ipMasqBackend"}},
		{alone("ptp", `"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24"}]}`), 7, []string{"10.1.0.5/24", "gateway"}},
		{static(""), 7, []string{"ipam", "no address"}},
		{static(`,"addresses":[{"address":"10.1.0.5"}]`), 7, []string{"ipam.addresses[0].address"}},
		{static(`,"addresses":[{"address":"10.1.0.5/24","gateway":"fd01::1"}]`), 7, []string{"ipam.addresses[0].gateway", "family"}},
		{static(`,"addresses":["10.1.0.5/24"]`), 6, []string{"ipam.addresses", "an object"}},
		{static(`,"addresses":[{"address":"10.1.0.5/24"}],"routes":[{"dst":"10.2.0.0/16","gw":"10.3.0.1"}]`), 999, []string{"10.2.0.0/16", "10.3.0.1"}},
		{alone("calico"), 7, []string{"ipam", "calico-ipam"}},
		{calico(ownIPAM, `"datastore_type":"etcdv3"`), 2, []string{"datastore_type", "plugins-only"}},
		{calico(ownIPAM, `"etcd_endpoints":"http://127.0.0.1:1"`), 2, []string{"etcd_endpoints"}},
		{calico(ownIPAM, `"feature_control":{"floating_ips":true}`), 2, []string{"floating_ips"}},
		{calico(ownIPAM, `"readiness_gates":["http://127.0.0.1:1"]`), 2, []string{"readiness_gates"}},
		{calico(ownIPAM, `"device_type":"tap"`), 7, []string{"device_type"}},
		{calico(ownIPAM, `"num_queues":-1`), 7, []string{"num_queues"}},
		{calico(bothFamilies), 7, []string{"assign_ipv6", "no IPv6 subnet"}},
		{calico(`"ipam":{"type":"calico-ipam","assign_ipv4":"yes"}`), 7, []string{"assign_ipv4", "yes"}},
		{calico(`"ipam":{"type":"calico-ipam","assign_ipv4":true}`), 6, []string{"ipam.assign_ipv4", "a string"}},
		{calico(`"ipam":{"type":"calico-ipam","assign_ipv4":"false"}`), 7, []string{"assign_ipv4"}},
		{calico(`"ipam":{"type":"calico-ipam","ipv4_pools":["default-ipv4-ippool"]}`), 2, []string{"ipv4_pools", "10.9.0.0/24"}},
		{calico(`"ipam":{"type":"host-local","subnet":"usePodCidrIPv6"}`), 7, []string{"subnet", "no IPv6 podCIDR"}},
		{multus(), 7, []string{"clusterNetwork", "delegates"}},
		{multus(`"delegates":{}`), 6, []string{"delegates", "a list"}},
		{multus(`"clusterNetwork":7`), 6, []string{"clusterNetwork", "!Config"}},
		{multus(`"clusterNetwork":"/run/absent.conflist"`), 11, []string{"clusterNetwork", "/run/absent.conflist"}},
		{multus(`"clusterNetwork":"absent","confDir":"/run/none"`), 11, []string{"clusterNetwork", "absent", "/run/none"}},
		{multus(`"clusterNetwork":"/run/net.d/corrupt.conflist"`), 7, []string{"clusterNetwork", "corrupt.conflist"}},
		{multus(`"clusterNetwork":"/run/net.d/loop.conf"`), 7, []string{"leads back"}},
		{multus(`"clusterNetwork":"/run/primary.conflist","defaultNetworks":["/run/absent"]`), 11, []string{"defaultNetworks[0]"}},
		{multus(`"clusterNetwork":"/run/primary.conflist","logOptions":{"maxAge":-1}`), 7, []string{"logOptions.maxAge"}},
		{multus(`"clusterNetwork":"/run/primary.conflist","auxiliaryCNIChainName":"../x"`), 7, []string{"auxiliaryCNIChainName"}},
		{delegating(primary, `{"name":"x"}`), 7, []string{"delegates[1]"}},
		{delegating(primary, `null`), 7, []string{"delegates[1]"}},
		{delegating(primary, alone("absent")), 11, []string{"network net", "absent", "install"}},
		{delegating(primary, alone("macvlan", `"mode":"x"`)), 7, []string{"network net on net1", "mode"}},
		{delegating(primary, listAt("9.0.0", "net", plugin("macvlan"))), 1, []string{"cniVersion", "9.0.0"}},
	} {
		p.Network = r.network
		expect.Refused(t, p.Run("ADD"), r.code, r.words...)
		expect.Equal(t, "what is left by "+r.network, p.Links()+n.Sh("find /var/lib/cni -path '*/attachments/*' -o -name '1[09]*.*.*.*'"), "lo")
		p.MustRun("DEL")
	}
	wantClean(n, p)
}
