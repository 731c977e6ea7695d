package ocicni_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/ocicni"
)

func (n *node) libcni() *libcni.CNIConfig {
	return libcni.NewCNIConfig([]string{n.extra, n.BinDir}, nil)
}

// libcniAdd attaches a pod as the runtime did before it switched libraries.
func (n *node) libcniAdd(file string, p pod) (result types.Result) {
	n.t.Helper()
	list, err := libcni.NetworkConfFromFile(filepath.Join(n.conf, file))
	n.check(err)
	if list.Name == "" {
		list.Name = file
	}
	p.ns.Sh("ip link set lo up")
	n.Must(func() (err error) {
		result, err = n.libcni().AddNetworkList(n.t.Context(), list, &libcni.RuntimeConf{
			ContainerID: p.ID, NetNS: p.NetNS, IfName: "eth0",
			CapabilityArgs: map[string]any{"portMappings": p.RuntimeConfig[list.Name].PortMappings},
		})
		return err
	})
	return result
}

func TestReadsLibcnisCache(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.write("a/ports.conf", portmap) // libcni leaves it out of the cache.
		n.write("nameless.conflist", network("", "0.4.0", 2))
		n.start()
		other := n.newPod("other")
		n.libcniAdd("a.conflist", other)
		other.ns.Serve("other", 80)
		wantClean := n.baseline(n.newPod("warm", "a", "nameless.conflist").publish("a", 8080))

		p, nameless := n.newPod("p").publish("a", 8080), n.newPod("nameless")
		n.libcniAdd("a.conflist", p)
		added := n.libcniAdd("nameless.conflist", nameless)
		attached, err := n.podStatus(nameless)
		n.check(err)
		expect.Equal(t, "the result", attached[0].Result, added)

		n.remove("a.conflist")
		n.remove("nameless.conflist")
		n.start()
		n.tearDown(p.bare(other.NetNS))
		n.tearDown(nameless.bare(""))
		wantClean()
		n.Reaches("other", "10.21.1.2", 80)
	})
}

func TestReadsABareResult(t *testing.T) {
	n := newNode(t, debian)
	n.write("a.conflist", network("a", "0.4.0", 1))
	n.write("b.conflist", network("b", "0.4.0", 2))
	n.start()
	p := n.newPod("p")
	added := n.libcniAdd("b.conflist", p)
	data, err := json.Marshal(added)
	n.check(err)
	n.Must(func() error { return os.WriteFile(results+"b-p-eth0", data, 0o600) })
	attached, err := n.podStatus(p)
	n.check(err)
	expect.Equal(t, "the status", attached, []ocicni.NetResult{{Result: added, NetAttachment: ocicni.NetAttachment{Name: "b", Ifname: "eth0"}}})
	n.tearDown(p)
	expect.Equal(t, "what is left", append(n.Leases("b"), n.cached()...), words(""))
}

func TestLibcniReadsTheCache(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.write("a/ports.conf", portmap)
		n.start()
		p := n.newPod("p").publish("a", 8080)
		wantClean := n.baseline(p)
		added := n.setUp(p)[0].Result
		expect.Equal(t, "modes", words(n.Sh("stat -c %%a %[1]s %[1]sa-p-eth0", results)), words("700 600"))

		var cached types.Result
		n.Must(func() error {
			attachments, err := n.libcni().GetCachedAttachments("p")
			if err != nil {
				return err
			}
			a := attachments[0]
			list, err := libcni.NetworkConfFromBytes(a.Config)
			if err != nil {
				return err
			}
			call := &libcni.RuntimeConf{ContainerID: a.ContainerID, NetNS: a.NetNS, IfName: a.IfName, Args: a.CniArgs, CapabilityArgs: a.CapabilityArgs}
			if cached, err = n.libcni().GetNetworkListCachedResult(list, call); err != nil {
				return err
			}
			return n.libcni().DelNetworkList(t.Context(), list, call)
		})
		expect.Equal(t, "the result", cached, added)
		wantClean()
	})
}

func TestCacheFileNamesCanCollide(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("1.conflist", network("a", "1.0.0", 1))
	n.write("2.conflist", network("a-b", "1.0.0", 2))
	n.start()
	n.setUp(n.newPod("b-c", "a"))
	twin := n.newPod("c", "a-b")
	n.failSetUp(twin, "belongs to sandbox b-c")
	n.tearDown(twin)
	expect.Equal(t, "what is on record", append(n.Leases("a"), n.cached()...), words("10.21.1.2 a-b-c-eth0"))
}
