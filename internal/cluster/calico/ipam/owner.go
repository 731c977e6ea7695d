package ipam

import (
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// owner is who has an address. It is never changed.
type owner struct {
	Handle    string            `json:"handle_id,omitempty"`
	Secondary map[string]string `json:"secondary,omitempty"`
}

// The keys of Secondary. All but the last two are Calico's, which gives one handle to all interfaces of a container on a network.
const (
	nodeKey      = "node"
	namespaceKey = "namespace"
	podKey       = "pod"
	timeKey      = "timestamp"
	typeKey      = "type"
	machineKey   = "vmi-name"
	interfaceKey = "interface"
	// ownerKey names the pod of any interface but the first. Given Calico's keys for a pod, calico-kube-controllers would
	// free the address, since the pod's status lacks it.
	ownerKey = "owner"
)

// firstInterface is the one whose addresses are in a pod's status.
const firstInterface = "eth0"

// timeLayout is how Calico writes the time of an allocation.
const timeLayout = "2006-01-02 15:04:05.999999999 -0700 MST"

func containerOwner(key ledger.Key, pod ledger.Pod, node string, since time.Time) owner {
	o := owner{Handle: key.Handle(), Secondary: map[string]string{
		nodeKey: node, interfaceKey: key.IfName, timeKey: since.UTC().Format(timeLayout),
	}}
	switch {
	case pod.Namespace == "" || pod.Name == "":
	case key.IfName == firstInterface:
		o.Secondary[namespaceKey], o.Secondary[podKey] = pod.Namespace, pod.Name
	default:
		o.Secondary[ownerKey] = pod.String()
	}
	return o
}

// handle leaves out the interface's name, which Calico's migration from host-local once appended after a line break.
func (o owner) handle() string {
	handle, _, _ := strings.Cut(o.Handle, "\r")
	return handle
}

func (o owner) node() string   { return o.Secondary[nodeKey] }
func (o owner) ifName() string { return o.Secondary[interfaceKey] }

func (o owner) pod() ledger.Pod {
	if namespace, name, found := strings.Cut(o.Secondary[ownerKey], "/"); found {
		return ledger.Pod{Namespace: namespace, Name: name}
	}
	return ledger.Pod{Namespace: o.Secondary[namespaceKey], Name: o.Secondary[podKey]}
}

// since returns the zero Time if the allocation does not say.
func (o owner) since() time.Time {
	since, _ := time.Parse(timeLayout, o.Secondary[timeKey])
	return since
}

func (o owner) is(other owner) bool {
	return o.handle() == other.handle() && o.ifName() == other.ifName()
}

// follows reports whether an owner got an address after another on the same node. The other is then out of date, as
// when a backup has brought it back.
func (o owner) follows(other owner) bool {
	return other.node() == o.node() && other.since().Before(o.since())
}

// isContainer is false for a KubeVirt machine, whose address outlives its pods.
func (o owner) isContainer() bool {
	return o.Secondary[machineKey] == "" && (o.ifName() != "" || o.pod().Namespace != "" && o.pod().Name != "")
}

func (o owner) isTunnel() bool { return strings.HasSuffix(o.Secondary[typeKey], "TunnelAddress") }

func (o owner) String() string {
	name := "the handle " + o.handle()
	if o.pod().Name != "" {
		name = "pod " + o.pod().String()
	}
	if o.node() != "" {
		name += " on node " + o.node()
	}
	return name
}
