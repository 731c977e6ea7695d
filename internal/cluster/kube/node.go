package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

const defaultKubeletPort = 10250

type nodeObject struct {
	Metadata struct {
		Meta
		Labels, Annotations map[string]string
	}
	Spec struct {
		PodCIDR  string
		PodCIDRs []string
	}
	Status struct {
		Addresses       []struct{ Type, Address string }
		Conditions      []struct{ Type, Status, Message string }
		DaemonEndpoints struct{ KubeletEndpoint struct{ Port int32 } }
	}
}

func (n nodeObject) Identity() Meta { return n.Metadata.Meta }

// member is all that matters of a Node object. Most updates leave it as it is.
type member struct {
	cluster.Node
	// joined says that it has published itself. unresponsive says that its kubelet has stopped reporting.
	joined, unresponsive bool
	// hasAgent says that an agent was the last to mark its network as ready. None can run on windows.
	hasAgent, windows bool
	podCIDRs          kernel.PerFamily[netip.Prefix]
}

// CalicoPrefix starts the names of the annotations in which Calico describes a node.
const CalicoPrefix = "projectcalico.org/"

// Description is what policies and Calico's network can know of a node. It is never changed.
type Description struct {
	// Calico has the annotations whose names start with CalicoPrefix.
	Calico    map[string]string
	Labels    map[string]string
	Addresses []netip.Addr
	PodCIDRs  kernel.PerFamily[netip.Prefix]
}

func (n nodeObject) description() *Description {
	d := &Description{Labels: n.Metadata.Labels, PodCIDRs: n.subnets()}
	for key, value := range n.Metadata.Annotations {
		if !strings.HasPrefix(key, CalicoPrefix) {
			continue
		} else if d.Calico == nil {
			d.Calico = map[string]string{}
		}
		d.Calico[key] = value
	}
	for _, address := range n.Status.Addresses {
		// The list has host names too.
		if addr, err := netip.ParseAddr(address.Address); err == nil {
			d.Addresses = append(d.Addresses, addr.Unmap().WithZone(""))
		}
	}
	return d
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
func (a annotations) change() string  { return string(a) + "backend-change" }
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

// agentMessage is that of the condition NetworkUnavailable. calico-node replaces it when it gets the node back.
const agentMessage = "Cleat is running on this node"

func (n nodeObject) hasAgent() bool {
	for _, condition := range n.Status.Conditions {
		if condition.Type == "NetworkUnavailable" {
			return condition.Status == "False" && condition.Message == agentMessage
		}
	}
	return false
}

// address returns the zero Addr if the annotation is missing.
func (n nodeObject) address(annotation string, family kernel.Family) (netip.Addr, error) {
	text := strings.TrimSpace(n.Metadata.Annotations[annotation])
	addr, err := netip.ParseAddr(text)
	if text != "" && (err != nil || kernel.FamilyOf(addr) != family || addr.Is4In6() || addr.Zone() != "") {
		return netip.Addr{}, fmt.Errorf("the annotation %s of node %s is %.80q, not an %s address",
			annotation, n.Metadata.Name, text, family)
	}
	return addr, nil
}

// member converts a Node object. The result has a subnet only in the families that the node publishes an address for.
func (a annotations) member(n nodeObject) member {
	values, subnets := n.Metadata.Annotations, n.subnets()
	m := member{Node: cluster.Node{Name: n.Metadata.Name, Backend: values[a.backend()], Change: values[a.change()]},
		joined: values[a.joined()] == "true", unresponsive: n.condition("Ready") == "Unknown"}
	m.podCIDRs, m.hasAgent, m.windows = subnets, n.hasAgent(), n.Metadata.Labels["kubernetes.io/os"] == "windows"
	for _, family := range kernel.Families {
		if addr, err := n.address(a.address(family), family); err != nil {
			m.Fault = err.Error()
		} else if addr.IsValid() {
			*m.Ends.Of(family) = cluster.End{Subnet: *subnets.Of(family), Address: addr,
				Data: strings.TrimSuffix(values[a.data(family)], "null")}
		}
	}
	return m
}

func (a annotations) profile(n nodeObject) (profile cluster.Profile, err error) {
	profile = n.kubelet()
	profile.Subnets, profile.Published = n.subnets(), a.member(n).Node
	for _, family := range kernel.Families {
		chosen, chosenErr := n.address(string(a)+"node-"+strings.TrimPrefix(a.address(family), string(a)), family)
		overwrite, overwriteErr := n.address(a.address(family)+"-overwrite", family)
		*profile.Chosen.Of(family), *profile.Overwrite.Of(family), err = chosen, overwrite, cmp.Or(err, chosenErr, overwriteErr)
	}
	return profile, err
}

func (n nodeObject) kubelet() (profile cluster.Profile) {
	profile.KubeletPort = cmp.Or(uint16(n.Status.DaemonEndpoints.KubeletEndpoint.Port), defaultKubeletPort)
	for _, address := range n.Status.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil && address.Type == "InternalIP" {
			registered := profile.Registered.Of(kernel.FamilyOf(addr))
			*registered = cmp.Or(*registered, addr)
		}
	}
	return profile
}

// of returns the annotations that publish a node. Those of a family that it lacks are nil.
func (a annotations) of(node cluster.Node) map[string]*string {
	values := map[string]*string{a.joined(): new("true"), a.backend(): &node.Backend, a.change(): nil}
	if node.Change != "" {
		values[a.change()] = &node.Change
	}
	for _, family := range kernel.Families {
		values[a.address(family)], values[a.data(family)] = nil, nil
		if end := node.Ends.Of(family); end.Address.IsValid() {
			values[a.address(family)], values[a.data(family)] = new(end.Address.String()), new(cmp.Or(end.Data, "null"))
		}
	}
	return values
}

type nodeMetadata struct {
	Metadata struct {
		Name        string
		Annotations map[string]string
	}
}

// metadataOnly asks the server to leave out the nodes' status, which is most of their size.
func metadataOnly(request *rest.Request, kind string) *rest.Request {
	return request.SetHeader("Accept", "application/json;as="+kind+";g=meta.k8s.io;v=v1,application/json")
}

// NodeAnnotation reads one annotation of a node. It is empty if the node lacks it.
func (c *Client) NodeAnnotation(ctx context.Context, name, key string) (string, error) {
	var node nodeMetadata
	err := c.do(ctx, &node, func(client *rest.RESTClient) *rest.Request {
		return metadataOnly(get(client, Path("api/v1", "", "nodes", name), nil), "PartialObjectMetadata")
	})
	return node.Metadata.Annotations[key], err
}

// NodeAnnotations reads one annotation of every node, by the node's name. It never reads from the server's cache.
func (c *Client) NodeAnnotations(ctx context.Context, key string) (map[string]string, error) {
	values := map[string]string{}
	for next := ""; ; {
		var page struct {
			Metadata struct{ Continue string }
			Items    []nodeMetadata
		}
		if err := c.do(ctx, &page, func(client *rest.RESTClient) *rest.Request {
			return metadataOnly(get(client, nodesPath, map[string]string{"limit": "500", "continue": next}),
				"PartialObjectMetadataList")
		}); err != nil {
			return nil, fmt.Errorf("list the nodes: %w", err)
		}
		for _, node := range page.Items {
			values[node.Metadata.Name] = node.Metadata.Annotations[key]
		}
		if next = page.Metadata.Continue; next == "" {
			return values, nil
		}
	}
}

// HasPods reports whether any pod that has not ended is bound to a node, which need not exist.
func (c *Client) HasPods(ctx context.Context, node string) (bool, error) {
	var list struct{ Items []struct{} }
	selector := "spec.nodeName=" + fields.EscapeValue(node) + ",status.phase!=Succeeded,status.phase!=Failed"
	if err := c.do(ctx, &list, func(client *rest.RESTClient) *rest.Request {
		return metadataOnly(get(client, "/api/v1/pods", map[string]string{"fieldSelector": selector}), "PartialObjectMetadataList")
	}); err != nil {
		return false, fmt.Errorf("list the pods of node %s: %w", node, err)
	}
	return len(list.Items) > 0, nil
}

// AnnotateNode patches the node's status subresource, so the permission for it cannot change its taints or subnets.
func (c *Client) AnnotateNode(ctx context.Context, name, key, value string) error {
	change := map[string]map[string]map[string]string{"metadata": {"annotations": {key: value}}}
	return c.Patch(ctx, Path("api/v1", "", "nodes", name)+"/status", change, nil)
}
