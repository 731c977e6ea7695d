package kubectl

import (
	"context"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/frontend/kubectl/traffic"
)

// calicoAddresses are the annotations in which a node with Calico's objects has its addresses.
var calicoAddresses = []string{"IPv4Address", "IPv6Address", "IPv4IPIPTunnelAddr", "IPv4VXLANTunnelAddr", "IPv6VXLANTunnelAddr"}

// nodeAddresses reads the addresses that a node's own connections can come from.
func (s *session) nodeAddresses(ctx context.Context) (all traffic.Nodes, _ error) {
	found, err := list[corev1.Node](ctx, s.api, nodes, metav1.ListOptions{})
	for _, node := range found {
		var texts []string
		for _, key := range calicoAddresses {
			if text := node.Annotations["projectcalico.org/"+key]; text != "" {
				texts = append(texts, text)
			}
		}
		// The overlay's tunnel has the first address of the node's range. Calico's pools ignore that range.
		if len(texts) == 0 {
			for _, text := range node.Spec.PodCIDRs {
				if subnet, err := netip.ParsePrefix(text); err == nil {
					all.Add(node.Name, subnet.Addr())
					all.PodRanges = append(all.PodRanges, subnet)
				}
			}
		}
		for _, one := range node.Status.Addresses {
			texts = append(texts, one.Address)
		}
		for _, text := range texts {
			text, _, _ = strings.Cut(text, "/")
			if address, err := netip.ParseAddr(text); err == nil {
				all.Add(node.Name, address)
			}
		}
	}
	return all, err
}
