package preflight

import (
	"context"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// installation has the settings of Calico's operator that matter by themselves. The operator passes the others on, and they
// are checked where they arrive: in calico-node's DaemonSet, the conflist, FelixConfiguration and the pools.
type installation struct {
	Metadata kube.Meta
	Spec     struct {
		Variant string
		CNI     struct {
			Type string
			IPAM struct{ Type string }
		}
		CalicoNetwork struct{ LinuxDataplane, LinuxPodInterfaceType, MultiInterfaceMode string }
	}
}

func (s *survey) installations(ctx context.Context) error {
	return each(ctx, s, "/apis/operator.tigera.io/v1/installations", "", func(one installation) {
		object, cni, network := "Installation "+one.Metadata.Name, one.Spec.CNI, one.Spec.CalicoNetwork
		s.variant(object, one.Spec.Variant)
		switch network.LinuxDataplane {
		case "", "Iptables", "Nftables":
		case "BPF":
			s.add(refused, object, "linuxDataplane is BPF: %s", noEBPF)
		default:
			s.add(refused, object, "linuxDataplane is %s: %s", network.LinuxDataplane, noVPP)
		}
		if cni.Type != "" && cni.Type != "Calico" {
			s.add(refused, object, "cni.type is %s: %s", cni.Type, policyOnly)
		} else if cni.IPAM.Type != "" && cni.IPAM.Type != "Calico" {
			s.add(refused, object, "cni.ipam.type is %s: %s", cni.IPAM.Type, otherIPAM)
		}
		if network.LinuxPodInterfaceType == "Netkit" {
			s.add(differs, object, "linuxPodInterfaceType is Netkit: %s", noNetkit)
		}
		if network.MultiInterfaceMode == "Multus" {
			s.add(differs, object, "multiInterfaceMode is Multus: Calico's policies apply only to a pod's first interface")
		}
		s.add(differs, object, "Cleat reads the pools and the configuration that the operator writes, but not this object. "+
			"Deleting it deletes what the operator has made, including its tier and policies")
	})
}
