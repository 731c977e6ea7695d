package main

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	calicoAPI      = "/apis/crd.projectcalico.org/v1/"
	addTarget      = 10 * time.Millisecond
	newBlockTarget = 200 * time.Millisecond
)

// calicoNode is a node of Calico's network, which has one peer.
type calicoNode struct {
	*multusNode
	peer *nettest.Namespace
}

// measureCalicoIPAM compares an ADD from Calico's pools with one from a node's subnet, and times a new block's way to a peer.
func measureCalicoIPAM(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, Calico's pools are left out of this run.**", err
	}
	plain, err := startMultusNode(t, opts, installed, apiServer)
	if err != nil {
		return "", err
	}
	n, err := startCalicoNodes(t, installed, apiServer)
	if err != nil {
		return "", err
	}
	var subnet, writes, block, routed samples
	for round := range untimedRounds + opts.rounds {
		subnetTime, subnetErr := plain.timeAdd(calicoChain)
		writesTime, writesErr := n.timeWrites(round)
		blockTime, blockErr := n.timeAdd(calicoChain)
		if err := errors.Join(subnetErr, writesErr, blockErr); err != nil {
			return "", err
		} else if round >= untimedRounds {
			subnet, writes, block = append(subnet, subnetTime), append(writes, writesTime), append(block, blockTime)
		}
	}
	events, err := logEvents(n.peer)
	if err != nil {
		return "", err
	}
	defer events.close()
	for round := range min(opts.rounds, 256) {
		took, err := n.timeNewBlock(netip.AddrFrom4([4]byte{10, 2, byte(round), 0}), events)
		if err != nil {
			return "", err
		}
		routed = append(routed, took)
	}
	row := func(name string, s samples) []string {
		return []string{name, fmt.Sprintf("%.1f / %.1f", milliseconds(s.median()), milliseconds(s.p95()))}
	}
	target := subnet.median() + writes.median() + addTarget
	return table([]string{fmt.Sprintf("Calico's pools, %d rounds", opts.rounds), "ms, median / p95"}, [][]string{
		row("ADD of calico, portmap and bandwidth, from the node's subnet", subnet), row("Writing a handle and a block", writes),
		row("The same ADD, from a block that the node has", block),
		{fmt.Sprintf("Target: at most %.1f", milliseconds(target)), verdict(block.median() <= target)},
		row("A new block, from the start of its ADD to the route on a peer", routed),
		{fmt.Sprintf("Target: under %.0f", milliseconds(newBlockTarget)), verdict(routed.median() < newBlockTarget)},
	}), nil
}

func calicoObject(kind, name string, spec object) object {
	return object{"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": object{"name": name}, "spec": spec}
}

// installCalicoKinds runs the kubectl that lies beside the program apiServer.
func installCalicoKinds(lan *nettest.LAN, server *nettest.APIServer, apiServer string) error {
	definitions, err := filepath.Abs("deploy/crds-calico.yaml")
	if err != nil {
		return err
	}
	for _, args := range []string{"create -f " + definitions, "wait --for condition=established crd --all"} {
		lan.Sh("%s --kubeconfig %s --cache-dir /run/kubectl %s",
			filepath.Join(filepath.Dir(apiServer), "kubectl"), server.Kubeconfig, args)
	}
	return nil
}

func startCalicoNodes(t *nettest.Program, installed, apiServer string) (*calicoNode, error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	server := lan.StartAPIServer(apiServer)
	if err := installCalicoKinds(lan, server, apiServer); err != nil {
		return nil, err
	}
	// Nobody reads the block, which is there to be written.
	if err := errors.Join(
		server.Create(calicoAPI+"ippools", calicoObject("IPPool", "pods", object{"cidr": "10.1.0.0/16", "vxlanMode": "Always"})),
		server.Create(calicoAPI+"ippools", calicoObject("IPPool", "fresh", object{
			"cidr": "10.2.0.0/16", "vxlanMode": "Always", "assignmentMode": "Manual", "allowedUses": []string{"Workload"},
		})),
		server.Create(calicoAPI+"ipamblocks", calicoObject("IPAMBlock", "10-3-0-0-26", object{
			"cidr": "10.3.0.0/26", "allocations": make([]*int, 64), "unallocated": make([]int, 64), "attributes": []object{},
			"strictAffinity": false,
		})),
	); err != nil {
		return nil, err
	}
	var nodes []*nettest.Node
	for _, name := range []string{"measured", "peer"} {
		node := lan.Join(installed)
		if err := (kubernetesStore{server: server}).register(node, name, remote(len(nodes)).subnet()); err != nil {
			return nil, err
		}
		node.StartAgent("--calico", "--multi-network", "--kubeconfig-file="+server.Kubeconfig, "--cni-conf-dir=/run/net.d").Await()
		nodes = append(nodes, node)
	}
	measured := &multusNode{host: &host{Host: nodes[0].Host, lastAddress: gateway}, server: server}
	return &calicoNode{measured, nodes[1].Namespace}, nil
}

// timeWrites makes the two writes that an ADD from a block needs.
func (n *calicoNode) timeWrites(round int) (time.Duration, error) {
	name := fmt.Sprint("bench.", round)
	time.Sleep(30 * time.Millisecond) // The server comes to rest, as it does before an ADD.
	start := time.Now()
	err := errors.Join(
		n.server.Create(calicoAPI+"ipamhandles",
			calicoObject("IPAMHandle", name, object{"handleID": name, "block": object{"10.3.0.0/26": 1}})),
		n.server.Patch(calicoAPI+"ipamblocks/10-3-0-0-26", object{"spec": object{"sequenceNumber": round + 1}}),
	)
	return time.Since(start), err
}

// timeNewBlock asks for the first address of a block that does not exist.
func (n *calicoNode) timeNewBlock(first netip.Addr, onPeer *eventLog) (time.Duration, error) {
	p, err := n.schedule()
	if err != nil {
		return 0, err
	}
	defer p.Destroy()
	n.Env = []string{n.Env[0] + ";IP=" + first.String()}
	plugins, start := calicoChain[:1], time.Now()
	if err := n.Do(func() error { return plugins.call(n.Host, add, p, untimed) }); err != nil {
		return 0, err
	}
	seen, err := onPeer.await(func(event kernelEvent) bool {
		dst, _ := event.route(unix.RTM_NEWROUTE)
		return dst == first
	})
	if err != nil {
		return 0, err
	}
	return seen[len(seen)-1].at.Sub(start), n.Do(func() error { return plugins.call(n.Host, del, p, untimed) })
}
