package attach

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// calicoLinkPrefix begins the name of each link that Felix takes for a pod's.
const calicoLinkPrefix = "cali"

// PlanCalicoHandover lists the steps that can be taken now to give the pod network back to calico-node. While awaited is not
// empty, it names what the rest of the steps wait for. On any other network the plan is empty.
func (e *Engine) PlanCalicoHandover() (plan []Action, awaited string, _ error) {
	node, err := e.Ledger.Node()
	if node == nil || node.Calico == nil {
		return nil, "", err
	}
	view, err := e.Firewall.View()
	if err != nil {
		return nil, "", err
	}
	if awaited = awaitedOfCalico(view, node); awaited != "" {
		if e.Ledger.Policed() && view.NFT.Tables[nft.Handover] == nil {
			plan = append(plan, Action{"drop new pods' traffic until Felix has their policies", func() error { return dropNewPods(view.Conn) }})
		}
		if e.Ledger.Policed() && e.PolicyDrift() != "" {
			plan = append(plan, Action{"put back the last NetworkPolicy", e.restorePolicy})
		}
		return plan, awaited, nil
	}
	if plan, err = e.planPolicy(); err != nil {
		return nil, "", err
	}
	overlay := ledger.Overlay{Slot: node.Slot}
	for _, one := range e.Ledger.Overlays() {
		if one.Slot == node.Slot {
			overlay = one
		}
	}
	// The rules go last, since the record of the node goes with them. They would masquerade and filter by lists that nobody keeps.
	return append(plan,
		Action{"leave the tunnels and the routes to calico-node", migrate.LeaveRoutesToCalico},
		Action{"remove the pod network's rules, as Felix's are in force", func() error { return e.Firewall.RemoveOverlay(overlay) }},
	), "", nil
}

func awaitedOfCalico(view firewall.View, node *ledger.Node) string {
	if !migrate.CalicoNodeRuns() {
		return "calico-node to start on this node"
	}
	for _, family := range kernel.Families {
		if len(kernel.OfFamily(node.Subnets, family)) > 0 && !migrate.FelixServes(view, family) {
			return fmt.Sprintf("Felix's rules for %s", family)
		}
	}
	if !slices.ContainsFunc(kernel.Families, func(family kernel.Family) bool { return migrate.FelixServes(view, family) }) {
		return "Felix's rules"
	}
	return ""
}

// dropNewPods covers the time in which Calico's plugin can attach a pod, and neither the agent nor Felix would isolate it.
func dropNewPods(conn *nft.Conn) error {
	links, err := link.All()
	if err != nil {
		return err
	}
	var known []string
	for _, found := range links {
		if name := found.Attrs().Name; strings.HasPrefix(name, calicoLinkPrefix) {
			known = append(known, name)
		}
	}
	return conn.DropNewLinks(calicoLinkPrefix, known)
}
