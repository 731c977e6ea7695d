package feed

import (
	"net/netip"
	"slices"
	"unique"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

type containerObject struct {
	RestartPolicy string
	Ports         []struct {
		Name, Protocol, HostIP  string
		ContainerPort, HostPort uint16
	}
}

type policyPod struct {
	Metadata struct {
		kube.Meta
		Labels      policy.Labels
		Annotations struct {
			Mirror string `json:"kubernetes.io/config.mirror"`
		}
	}
	Spec struct {
		NodeName, ServiceAccountName string
		HostNetwork                  bool
		Containers, InitContainers   []containerObject
	}
	Status struct {
		Phase, PodIP, HostIP string
		PodIPs, HostIPs      []struct{ IP string }
		Conditions           publishedAddresses
	}
}

func (p policyPod) Identity() kube.Meta { return p.Metadata.Meta }

func addresses(first string, all []struct{ IP string }) []netip.Addr {
	texts := []string{first}
	for _, one := range all {
		texts = append(texts, one.IP)
	}
	return parseAll(texts...)
}

// intern returns the one shared copy of a string that thousands of pods have.
func intern(text string) string { return unique.Make(text).Value() }

// model counts the named ports of containers that keep running. With calico it counts those of all init containers, as Felix does.
func (p policyPod) model(calico bool) *policy.Pod {
	meta := p.Metadata
	pod := &policy.Pod{
		Pod:    ledger.Pod{Namespace: intern(meta.Namespace), Name: meta.Name, UID: meta.UID},
		Labels: meta.Labels, Node: intern(p.Spec.NodeName),
		NodeAddresses: addresses(p.Status.HostIP, p.Status.HostIPs), HostNetwork: p.Spec.HostNetwork,
		Static: meta.Annotations.Mirror != "",
	}
	// A pod that has finished keeps its address in its status, although another may have it by now.
	if pod.Finished = p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed"; !pod.Finished {
		pod.Addresses, pod.Secondary = addresses(p.Status.PodIP, p.Status.PodIPs), p.Status.Conditions.addresses
	}
	for i, container := range slices.Concat(p.Spec.Containers, p.Spec.InitContainers) {
		keepsRunning := i < len(p.Spec.Containers) || container.RestartPolicy == "Always"
		for _, port := range container.Ports {
			protocol := policy.ProtocolNamed(port.Protocol)
			if port.Name != "" && (keepsRunning || calico) {
				pod.Ports = append(pod.Ports, policy.NamedPort{Name: port.Name, Protocol: protocol, Number: port.ContainerPort})
			}
			if port.HostPort != 0 && !pod.HostNetwork && keepsRunning {
				address, _ := netip.ParseAddr(port.HostIP)
				pod.HostPorts = append(pod.HostPorts, policy.HostPort{
					Address: address, Protocol: protocol, Number: port.HostPort, Target: port.ContainerPort,
				})
			}
		}
	}
	return pod
}

func (f *Feed) pod(object policyPod) *policy.Pod {
	pod := object.model(f.calico)
	if f.calico {
		pod.ServiceAccount = intern(object.Spec.ServiceAccountName)
		pod.Labels = source.CalicoPodLabels(pod)
	}
	return pod
}

// labelledObject is a namespace or a service account.
type labelledObject struct {
	Metadata struct {
		kube.Meta
		Labels policy.Labels
	}
}

func (n labelledObject) Identity() kube.Meta { return n.Metadata.Meta }

func (f *Feed) namespace(n labelledObject) policy.Labels {
	if f.calico {
		return source.CalicoLabels(n.Metadata.Name, n.Metadata.Labels)
	} else if n.Metadata.Labels == nil {
		return policy.Labels{}
	}
	return n.Metadata.Labels
}
