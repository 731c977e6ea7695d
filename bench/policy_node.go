package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The agent's own list, as far as it matters here.
var clusterChain = chain{{"type": "cleat"}}

// policyNode is a real node of the cluster, and plays its kubelet.
type policyNode struct {
	*host
	name, address string
	server        *nettest.APIServer
	flags         []string
	agent         *nettest.Agent
	// replica is the one of each resident that runs here.
	replica int
	// pods are the residents of the first two namespaces, of which the first may call the second.
	pods podPair
}

// joinPolicyNode adds the ith real node to the cluster, and starts its agent.
func (s kubernetesStore) joinPolicyNode(lan *nettest.LAN, installed, name string, i int, flags []string) (*policyNode, error) {
	node := lan.Join(installed)
	if err := s.register(node, name, netip.MustParsePrefix(fmt.Sprintf("10.0.%d.0/24", 1+i))); err != nil {
		return nil, err
	}
	n := &policyNode{
		host: &host{Host: node.Host, lastAddress: gateway}, name: name, address: node.V4, server: s.server, replica: i,
		flags: slices.Concat(s.flags(), flags, []string{"--ip-masq", "--ip-blackhole-route", "--multi-network", "--cni-conf-dir=/run/net.d"}),
	}
	_, err := n.start()
	return n, err
}

// start runs the agent, and returns how long that took to be ready.
func (n *policyNode) start() (time.Duration, error) {
	started := time.Now()
	for n.agent = n.StartAgent(n.flags...); ; time.Sleep(50 * time.Millisecond) {
		if ready, why := n.agent.Ready(); ready {
			return time.Since(started), nil
		} else if n.agent.Ended() || time.Since(started) > 3*time.Minute {
			return 0, fmt.Errorf("cleatd is not ready: %s\n%s", why, n.agent.Log())
		}
	}
}

// sandbox is a pod on a real node.
type sandbox struct {
	*pod
	path, args string
}

func (n *policyNode) schedule(w workload, replica int) (sandbox, error) {
	s := sandbox{pod: n.newPod(), path: w.podsPath() + "/" + w.podName(replica)}
	var created struct{ Metadata struct{ UID string } }
	err := errors.Join(n.server.Create(w.podsPath(), w.pod(replica, n.name)), n.server.Get(s.path, &created))
	s.args = fmt.Sprintf("IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s", w.namespaceName(), w.podName(replica), created.Metadata.UID)
	return s, err
}

func (n *policyNode) run(v verb, s sandbox, run runner) error {
	defer func(env []string) { n.Env = env }(n.Env)
	n.Env = []string{"CNI_ARGS=" + s.args}
	return n.Do(func() error { return clusterChain.call(n.Host, v, s.pod, run) })
}

func (s sandbox) addressGiven() (netip.Addr, error) {
	var result nettest.Result
	if err := json.Unmarshal(s.result, &result); err != nil || len(result.IPs) == 0 {
		return netip.Addr{}, errors.Join(fmt.Errorf("no address in the result %s", s.result), err)
	}
	return result.IPs[0].Address.Addr(), nil
}

// fill starts the residents.
func (n *policyNode) fill() error {
	for namespace := range policyNamespaces {
		s, err := n.schedule(residentOf(namespace), n.replica)
		if err == nil {
			err = n.run(add, s, untimed)
		}
		if err != nil {
			return err
		}
		address, err := s.addressGiven()
		if err != nil {
			return err
		} else if err := n.server.Patch(s.path+"/status", object{"status": runningAt(address, n.address)}); err != nil {
			return err
		}
		switch namespace {
		case 0:
			n.pods.client = s.Container
		case 1:
			n.pods.server, n.pods.address = s.Container, address
			s.Serve("server", lastPickedPort)
		}
	}
	return nil
}

// timeAdd starts and ends a pod of a workload that has none here, so that its policy's sets must be filled.
func (n *policyNode) timeAdd(round int) (took time.Duration, _ error) {
	s, err := n.schedule(residentOf(round%policyNamespaces).next(), replicas+n.replica)
	if err != nil {
		return 0, err
	}
	time.Sleep(callPause)
	err = errors.Join(n.run(add, s, timed(&took)), n.run(del, s, untimed), n.server.Delete(s.path))
	time.Sleep(2 * callPause)
	return took, err
}

// require tries one connection from the client to the server.
func (n *policyNode) require(allowed bool) error {
	wait := callPause
	if allowed {
		wait = timeout
	}
	if _, err := n.pods.client.Fetch("tcp", n.pods.address.String(), lastPickedPort, wait); (err == nil) != allowed {
		return errors.Join(fmt.Errorf("%s: a connection was answered: %t, want %t", n.name, err == nil, allowed), err)
	}
	return nil
}

// requireIsolated tries a port where nothing listens, which with no policy would be refused at once.
func (n *policyNode) requireIsolated() error {
	_, err := n.pods.client.Fetch("tcp", n.pods.address.String(), 1, callPause)
	if failure, ok := errors.AsType[net.Error](err); !ok || !failure.Timeout() {
		return errors.Join(fmt.Errorf("%s: a forbidden connection was not dropped", n.name), err)
	}
	return nil
}
