package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// calicoChain is the default network of a cluster that has Multus and Calico.
var calicoChain = chain{
	{"type": "calico", "datastore_type": "kubernetes", "ipam": object{"type": "calico-ipam"}, "policy": object{"type": "k8s"}},
	{"type": "portmap", "snat": true, "capabilities": object{"portMappings": true}},
	{"type": "bandwidth", "capabilities": object{"bandwidth": true}},
}

const podsPath = "/api/v1/namespaces/default/pods"

// multusNode is a node whose agent serves multus-shim.
type multusNode struct {
	*host
	server *nettest.APIServer
	shim   chain
}

// measureMultus compares ADD through multus-shim with the same chain called directly, plus the write of the pod's status.
func measureMultus(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, multus-shim is left out of this run.**", err
	}
	n, err := startMultusNode(t, opts, installed, apiServer)
	if err != nil {
		return "", err
	}
	var direct, write, shim samples
	for round := range untimedRounds + opts.rounds {
		// Taking turns spreads the machine's noise over all three.
		directTime, directErr := n.timeAdd(calicoChain)
		writeTime, writeErr := n.timeWrite()
		shimTime, shimErr := n.timeAdd(n.shim)
		if err := errors.Join(directErr, writeErr, shimErr); err != nil {
			return "", err
		} else if round >= untimedRounds {
			direct, write, shim = append(direct, directTime), append(write, writeTime), append(shim, shimTime)
		}
	}
	row := func(name string, s samples) []string {
		return []string{name, fmt.Sprintf("%.1f / %.1f", milliseconds(s.median()), milliseconds(s.p95()))}
	}
	target := direct.median() + write.median()
	return table([]string{fmt.Sprintf("ADD of calico, portmap and bandwidth, %d rounds", opts.rounds), "ms, median / p95"}, [][]string{
		row("Called directly", direct), row("One write of a pod's status", write), row("Through `multus-shim`", shim),
		{fmt.Sprintf("Target: at most %.1f", milliseconds(target)), verdict(shim.median() <= target)},
	}), nil
}

func startMultusNode(t *nettest.Program, opts options, installed, apiServer string) (*multusNode, error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	node := lan.Join(installed)
	opened, err := kubernetesOpener(apiServer)(t, node)
	if err != nil {
		return nil, err
	}
	const conflist = "/run/10-calico.conflist"
	text, err := json.Marshal(object{"cniVersion": "1.0.0", "name": network, "plugins": calicoChain})
	if err != nil {
		return nil, err
	}
	node.Must(func() error { return os.WriteFile(conflist, text, 0o600) })
	nettest.AgentProgram = opts.cleatd()
	node.StartAgent(append(opened.flags(), "--multi-network", "--ip-masq", "--cni-conf-dir=/run/net.d")...).Await()
	return &multusNode{host: &host{Host: node.Host, lastAddress: gateway}, server: opened.(kubernetesStore).server, shim: chain{
		{"type": "multus-shim", "clusterNetwork": conflist, "binDir": installed, "capabilities": object{"portMappings": true}},
	}}, nil
}

// schedule makes a pod and its object, and lets the API server come to rest.
func (n *multusNode) schedule() (p *pod, err error) {
	p = n.newPod()
	var created struct{ Metadata struct{ UID string } }
	err = errors.Join(n.server.Create(podsPath, object{
		"metadata": object{"name": p.ID}, "spec": object{"nodeName": "measured", "containers": []object{{"name": "main", "image": "cleat.invalid/none"}}},
	}), n.server.Get(podsPath+"/"+p.ID, &created))
	n.Env = []string{"CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + p.ID + ";K8S_POD_UID=" + created.Metadata.UID}
	time.Sleep(30 * time.Millisecond)
	return p, err
}

func (n *multusNode) timeAdd(plugins chain) (took time.Duration, _ error) {
	p, err := n.schedule()
	if err != nil {
		return 0, err
	}
	defer p.Destroy()
	err = n.Do(func() error {
		if err := plugins.call(n.Host, add, p, timed(&took)); err != nil {
			return err
		}
		p.Serve(p.ID, p.ports[0].ContainerPort)
		if _, err := n.Fetch("tcp", nettest.HostV4, p.ports[0].HostPort, timeout); err != nil {
			return fmt.Errorf("reach the pod's host port: %w", err)
		}
		return plugins.call(n.Host, del, p, untimed)
	})
	return took, err
}

func (n *multusNode) timeWrite() (time.Duration, error) {
	p, err := n.schedule()
	if err != nil {
		return 0, err
	}
	defer p.Destroy()
	const status = `[{"name": "bench", "interface": "eth0", "ips": ["10.0.1.2"], "mac": "02:00:00:00:00:01", "default": true, "dns": {}}]`
	start := time.Now()
	err = n.server.Patch(podsPath+"/"+p.ID+"/status", object{"metadata": object{"annotations": object{"k8s.v1.cni.cncf.io/network-status": status}}})
	return time.Since(start), err
}
