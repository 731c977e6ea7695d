package ledger

import (
	"encoding/json"
	"net/netip"

	"github.com/cleatnet/cleat/internal/cni"
)

// Group is the networks that one call of the runtime gave a pod. Each member has a record of its own.
type Group struct {
	// Call is the runtime's ADD, kept so that it can be made again when the pod's annotation changes.
	Call Delegate `json:"call"`
	// Annotation is the text that the members follow from.
	Annotation string `json:"annotation,omitempty"`
	// Unsettled says that a change was begun, so that the members may not match any annotation.
	Unsettled bool     `json:"unsettled,omitempty"`
	Members   []Member `json:"members"`
}

// Member is one network of a Group.
type Member struct {
	Key
	// Name is the network's name in the pod's status annotation. A member with no name is left out of that.
	Name string `json:"name,omitempty"`
	// Selection is the annotation's entry that asked for it, if any.
	Selection json.RawMessage `json:"wish,omitempty"`
	// List, Args and Capabilities are what the member's plugins are run with.
	List         json.RawMessage            `json:"list"`
	Args         [][2]string                `json:"args,omitempty"`
	Capabilities map[string]json.RawMessage `json:"capabilities,omitempty"`
	// Device is the device that the member took of the pod's Resource, and DeviceInfo is a file about that device.
	Resource   string `json:"resource,omitempty"`
	Device     string `json:"device,omitempty"`
	DeviceInfo string `json:"deviceInfo,omitempty"`
	// Result is what its ADD answered, once it has.
	Result *cni.Result `json:"result,omitempty"`
}

// Group returns the network group that the record is the parent of, if any.
func (r *Record) Group() *Group {
	for _, step := range r.Steps {
		if step.Group != nil {
			return step.Group
		}
	}
	return nil
}

// APIAccess is how a plugin reaches the API server when no agent runs.
type APIAccess struct {
	Kubeconfig string `json:"kubeconfig,omitempty"`
	Server     string `json:"server,omitempty"`
	// Path is CNI_PATH, where cleatd is looked for.
	Path string `json:"path,omitempty"`
}

// Pooled is addresses from pools that the whole cluster shares, in Whereabouts' objects.
type Pooled struct {
	Access  APIAccess      `json:"access,omitzero"`
	Network string         `json:"network,omitempty"`
	Subnets []netip.Prefix `json:"subnets"`
	// Namespace and Addresses are known once the addresses have been allocated.
	Namespace string         `json:"namespace,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
}

// Assigned is addresses from Calico's pools, which the attachment has under its key's Handle.
type Assigned struct {
	// Addresses is empty until the agent has answered.
	Addresses []netip.Prefix `json:"addresses,omitempty"`
}

// Handle returns the name by which Calico's IPAM knows the container on this network.
func (k Key) Handle() string { return k.Network + "." + k.ContainerID }

// Retraction is the annotations, Values, that the pod gets when the attachment ends, as long as it still has those in
// Provided. Setting them is tried once, and a failure is ignored.
type Retraction struct {
	Access   APIAccess         `json:"access,omitzero"`
	Values   map[string]string `json:"values"`
	Provided map[string]string `json:"provided"`
}
