package kube

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

const defaultKubeletPort = 10250

type nodeObject struct {
	Metadata struct {
		Meta
		Annotations map[string]string
	}
	Spec struct {
		PodCIDR  string
		PodCIDRs []string
	}
	Status struct {
		Addresses       []struct{ Type, Address string }
		Conditions      []struct{ Type, Status string }
		DaemonEndpoints struct{ KubeletEndpoint struct{ Port int32 } }
	}
}

func (n nodeObject) Identity() Meta { return n.Metadata.Meta }

// member is all that matters of a Node object. Most updates leave it as it is.
type member struct {
	cluster.Node
	// joined says that it has published itself. unresponsive says that its kubelet has stopped reporting.
	joined, unresponsive bool
	podCIDRs             kernel.PerFamily[netip.Prefix]
}

// annotations is the prefix of the names of Flannel's annotations.
type annotations string

func parsePrefix(prefix string) (annotations, error) {
	if !strings.Contains(prefix, "/") {
		prefix += "/"
	} else if !strings.HasSuffix(prefix, "/") && !strings.HasSuffix(prefix, "-") {
		prefix += "-"
	}
	if faults := validation.IsQualifiedName(prefix + "public-ipv6-overwrite"); len(faults) > 0 {
		return "", cluster.Errorf("--kube-annotation-prefix", "%.80q cannot start an annotation's name: %s", prefix, faults[0])
	}
	return annotations(prefix), nil
}

func (a annotations) address(family kernel.Family) string {
	return string(a) + kernel.Pick(family, "public-ip", "public-ipv6")
}

func (a annotations) data(family kernel.Family) string {
	return string(a) + kernel.Pick(family, "backend-data", "backend-v6-data")
}

func (a annotations) backend() string { return string(a) + "backend-type" }
func (a annotations) joined() string  { return string(a) + "kube-subnet-manager" }

func (n nodeObject) subnets() (subnets kernel.PerFamily[netip.Prefix]) {
	for _, text := range append(n.Spec.PodCIDRs, n.Spec.PodCIDR) {
		if subnet, err := netip.ParsePrefix(text); err == nil {
			*subnets.Of(kernel.FamilyOf(subnet.Addr())) = subnet.Masked()
		}
	}
	return subnets
}

func (n nodeObject) condition(kind string) string {
	for _, condition := range n.Status.Conditions {
		if condition.Type == kind {
			return condition.Status
		}
	}
	return ""
}

// address returns the zero Addr if the annotation is missing.
func (n nodeObject) address(annotation string, family kernel.Family) (netip.Addr, error) {
	text := strings.TrimSpace(n.Metadata.Annotations[annotation])
	addr, err := netip.ParseAddr(text)
	if text != "" && (err != nil || kernel.FamilyOf(addr) != family || addr.Is4In6() || addr.Zone() != "") {
		return netip.Addr{}, fmt.Errorf("the annotation %s of node %s is %.80q, not an %s address", annotation, n.Metadata.Name, text, family)
	}
	return addr, nil
}

// member converts a Node object. The result has a subnet only in the families that the node publishes an address for.
func (a annotations) member(n nodeObject) member {
	values, subnets := n.Metadata.Annotations, n.subnets()
	m := member{Node: cluster.Node{Name: n.Metadata.Name, Backend: values[a.backend()]}, joined: values[a.joined()] == "true", unresponsive: n.condition("Ready") == "Unknown"}
	m.podCIDRs = subnets
	for _, family := range kernel.Families {
		if addr, err := n.address(a.address(family), family); err != nil {
			m.Fault = err.Error()
		} else if addr.IsValid() {
			*m.Ends.Of(family) = cluster.End{Subnet: *subnets.Of(family), Address: addr, Data: strings.TrimSuffix(values[a.data(family)], "null")}
		}
	}
	return m
}

func (a annotations) profile(n nodeObject) (profile cluster.Profile, err error) {
	profile = cluster.Profile{Subnets: n.subnets(), Published: a.member(n).Node, KubeletPort: cmp.Or(uint16(n.Status.DaemonEndpoints.KubeletEndpoint.Port), defaultKubeletPort)}
	for _, family := range kernel.Families {
		chosen, chosenErr := n.address(string(a)+"node-"+strings.TrimPrefix(a.address(family), string(a)), family)
		overwrite, overwriteErr := n.address(a.address(family)+"-overwrite", family)
		*profile.Chosen.Of(family), *profile.Overwrite.Of(family), err = chosen, overwrite, cmp.Or(err, chosenErr, overwriteErr)
	}
	for _, address := range n.Status.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil && address.Type == "InternalIP" {
			registered := profile.Registered.Of(kernel.FamilyOf(addr))
			*registered = cmp.Or(*registered, addr)
		}
	}
	return profile, err
}

// of returns the annotations that publish a node. Those of a family that it lacks are nil.
func (a annotations) of(node cluster.Node) map[string]*string {
	values := map[string]*string{a.joined(): new("true"), a.backend(): &node.Backend}
	for _, family := range kernel.Families {
		values[a.address(family)], values[a.data(family)] = nil, nil
		if end := node.Ends.Of(family); end.Address.IsValid() {
			values[a.address(family)], values[a.data(family)] = new(end.Address.String()), new(cmp.Or(end.Data, "null"))
		}
	}
	return values
}
