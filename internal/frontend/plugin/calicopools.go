package plugin

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// calicoPools is addresses from Calico's pools, which the agent assigns. It serves calico-ipam and the native type on a
// node of Calico's network.
type calicoPools struct{ request agentapi.AssignRequest }

// onCalicoNode holds from the agent's first start until the host reboots, whether the agent is running or not.
func onCalicoNode() bool {
	node, _ := ledger.FromEnvironment().Node()
	return node != nil && node.Calico != nil
}

// prepare adds the addresses that the pod or the runtime names.
func (p *calicoPools) prepare(c *call) error {
	for _, one := range c.namedAddresses() {
		addr, err := one.address()
		if err != nil {
			return err
		} else if !addr.IsValid() {
			continue
		}
		fixed := p.request.Fixed.Of(kernel.FamilyOf(addr))
		if fixed.IsValid() && *fixed != addr {
			return invalid(one.key, "%s and %s are both asked for, and a pod has one address of each family; keep one", fixed, addr)
		}
		*fixed = addr
	}
	return c.refuseUnknownArgs()
}

func (p *calicoPools) add(_ *call, a *attach.Attachment) (result cni.Result, _ error) {
	addresses, err := a.AssignFromCalico(p.request)
	for _, address := range addresses {
		result.IPs = append(result.IPs, cni.IP{Address: address})
	}
	return result, err
}

// check asks the cluster nothing, since a pod is no worse off while the API server is away.
func (*calicoPools) check(*call, *kernel.Namespace, bool) error { return nil }

func (*calicoPools) status(c *call, _ *attach.Engine) error {
	return c.cluster("", "").Tell(agentapi.Ping, nil, 3*time.Second)
}

// lookUpCalicoPod is lookUpPod on a node of Calico's network. There a pod inherits some annotations from its namespace.
func (c *call) lookUpCalicoPod(cluster agentapi.Cluster) (pod agentapi.Pod, found bool, err error) {
	if c.pod().Namespace == "" || c.pod().Name == "" {
		return pod, false, nil
	}
	agentapi.AwaitRestart(cluster.RunDir)
	var inherited map[string]string
	var namespaceErr error
	var asking sync.WaitGroup
	asking.Go(func() {
		inherited, namespaceErr = agentapi.Ask[map[string]string](cluster.RunDir, agentapi.GetNamespace,
			c.pod().Namespace, agentapi.Timeout)
	})
	pod, found, err = c.lookUpPod(cluster)
	if asking.Wait(); pod.Annotations == nil {
		pod.Annotations = map[string]string{}
	}
	for _, name := range []string{"ipv4pools", "ipv6pools", "ipFamilies"} {
		pod.Annotations[calicoPrefix+name] = cmp.Or(pod.Annotations[calicoPrefix+name], inherited[calicoPrefix+name])
	}
	return pod, found, cmp.Or(err, namespaceErr)
}

// nativePools returns the native type's addresses on a node of Calico's network. Unless its annotations say otherwise, a
// pod gets one of each family in which it has a pool.
func nativePools(c *call) (*calicoPools, error) {
	var pod agentapi.Pod
	var err error
	if c.verb == "ADD" {
		// A container with no object, such as a static pod that has just started, has no annotations.
		if pod, _, err = c.lookUpCalicoPod(c.cluster("", "")); err != nil && !errors.Is(err, agentapi.ErrMissing) {
			return nil, err
		}
	}
	wishes, err := calicoAnnotations(pod.Annotations).wishes()
	if err != nil {
		return nil, err
	}
	p := &calicoPools{agentapi.AssignRequest{Families: wishes.families, Pools: wishes.pools}}
	inner := c.with(c.stdin)
	inner.required = append(inner.required, wishes.required...)
	return p, p.prepare(inner)
}
