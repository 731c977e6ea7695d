package calicoipam

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// firstPools describes the IPPools that the agent makes for a cluster that has none.
type firstPools struct {
	// cidrs has at most one of each family.
	cidrs         []netip.Prefix
	encapsulation string
	natOutgoing   bool
	blockSize     kernel.PerFamily[int]
	// done keeps an agent from bringing back a pool that is deleted while it runs.
	done bool
}

// encapsulations are named as by Calico's operator.
var encapsulations = []string{"VXLAN", "VXLANCrossSubnet", "IPIP", "IPIPCrossSubnet", "None"}

func (p *firstPools) declare(flags *agent.Flags) {
	flags.Func("calico-pool", "if the cluster has no IPPool, make one with this `range`; may be given once for each family", p.addRange)
	flags.StringVar(&p.encapsulation, "calico-pool-encapsulation", "VXLAN", "that pool's `tunnel`: "+strings.Join(encapsulations, ", "))
	flags.BoolVar(&p.natOutgoing, "calico-pool-nat-outgoing", true, "masquerade that pool's traffic to the outside")
	flags.IntVar(&p.blockSize.V4, "calico-pool-block-size", 26, "the prefix `length` of that pool's IPv4 blocks")
	flags.IntVar(&p.blockSize.V6, "calico-pool-ipv6-block-size", 122, "the prefix `length` of its IPv6 blocks")
	flags.Check(p.validate)
}

func (p *firstPools) addRange(text string) error {
	cidr, err := netip.ParsePrefix(text)
	switch family := kernel.FamilyOf(cidr.Addr()); {
	case err != nil || cidr != cidr.Masked() || cidr.Addr().Is4In6():
		return fmt.Errorf("write a network's first address and its length, such as 10.244.0.0/16")
	case !cidr.Addr().IsGlobalUnicast() || !kernel.LastOf(cidr).IsGlobalUnicast():
		return fmt.Errorf("pods cannot have such addresses")
	case len(kernel.OfFamily(p.cidrs, family)) > 0:
		return fmt.Errorf("an %s range has been given already; create further IPPools with kubectl", family)
	}
	p.cidrs = append(p.cidrs, cidr)
	return nil
}

func (p *firstPools) validate() error {
	if !slices.Contains(encapsulations, p.encapsulation) {
		return cluster.Errorf("--calico-pool-encapsulation", "%.40q is not one of %s",
			p.encapsulation, strings.Join(encapsulations, ", "))
	}
	for _, cidr := range p.cidrs {
		family, bits := kernel.FamilyOf(cidr.Addr()), cidr.Addr().BitLen()
		flag := kernel.Pick(family, "--calico-pool-block-size", "--calico-pool-ipv6-block-size")
		if err := agent.Within(flag, *p.blockSize.Of(family), max(cidr.Bits(), bits-12), bits); err != nil {
			return err
		}
	}
	return nil
}

// poolName is calico-node's name for the pool. Since all nodes use it, only one of those that race can create the pool.
func poolName(cidr netip.Prefix) string {
	return "default-" + strings.ToLower(kernel.FamilyOf(cidr.Addr()).String()) + "-ippool"
}

// object has every default spelled out, since Calico's programs expect its own API server to have done that.
func (p *firstPools) object(cidr netip.Prefix) map[string]any {
	family := kernel.FamilyOf(cidr.Addr())
	spec := map[string]any{
		"cidr": cidr, "blockSize": *p.blockSize.Of(family), "natOutgoing": p.natOutgoing, "ipipMode": "Never", "vxlanMode": "Never",
		"nodeSelector": "all()", "allowedUses": []calico.Use{calico.Workload, calico.Tunnel}, "assignmentMode": "Automatic",
	}
	tunnel, crossSubnet := strings.CutSuffix(p.encapsulation, "CrossSubnet")
	mode := map[bool]string{false: "Always", true: "CrossSubnet"}[crossSubnet]
	if tunnel == "IPIP" && family == kernel.IPv4 {
		spec["ipipMode"] = mode
	} else if tunnel != "None" { // IPIP cannot carry IPv6.
		spec["vxlanMode"] = mode
	}
	return map[string]any{"apiVersion": calico.APIVersion, "kind": "IPPool", "metadata": kube.Meta{Name: poolName(cidr)}, "spec": spec}
}

// missing returns the pools to create. There are none if the cluster has any pool but these.
func (p *firstPools) missing(existing []calico.Object[calico.Pool]) []netip.Prefix {
	missing := slices.Clone(p.cidrs)
	for _, pool := range existing {
		at := slices.Index(missing, pool.Spec.CIDR)
		if at < 0 || pool.Meta.Name != poolName(pool.Spec.CIDR) {
			return nil
		}
		missing = slices.Delete(missing, at, at+1)
	}
	return missing
}

// createFirstPools is a round of the job first-pool.
func (f *feature) createFirstPools(ctx context.Context) error {
	p, client, view := &f.firstPools, f.kubernetes.Client, f.view()
	if p.done = p.done || len(p.missing(view.Pools)) == 0; p.done {
		return nil
	}
	existing, err := kube.List[calico.Object[calico.Pool]](ctx, client, calico.Path("ippools", ""), "")
	if err != nil {
		return fmt.Errorf("list the IPPools: %w", err)
	}
	for _, cidr := range p.missing(existing) {
		for name, node := range view.Nodes {
			if slices.ContainsFunc(node.Addresses, cidr.Contains) {
				return cluster.Errorf("--calico-pool", "%s has the address of node %s; choose a range that nothing else uses", cidr, name)
			}
		}
		// Blocks outside it would be those of a pool that was deleted by mistake, and whose pods may still run.
		for _, b := range view.Blocks {
			if len(existing) == 0 && b.Spec.CIDR.IsValid() && !kernel.Covers(p.cidrs, b.Spec.CIDR) {
				return cluster.Errorf("--calico-pool", "the cluster has no IPPool, but has the block %s; create its pool again",
					b.Spec.CIDR)
			}
		}
		if err := client.Create(ctx, calico.Path("ippools", ""), p.object(cidr)); err == nil {
			slog.Info("created an IPPool, since the cluster had none", "name", poolName(cidr), "cidr", cidr)
		} else if !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("create the IPPool %s: %w", poolName(cidr), err)
		}
	}
	p.done = true
	return nil
}
