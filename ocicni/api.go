package ocicni

import (
	"context"

	"github.com/containernetworking/cni/pkg/types"
)

const (
	// CNIPluginName is what [CNIPlugin.Name] returns.
	CNIPluginName = "cni"
	// DefaultInterfaceName is the first name given to an attachment that has none.
	DefaultInterfaceName = "eth0"
	// DefaultConfDir holds the configuration files, unless another directory is given.
	DefaultConfDir = "/etc/cni/net.d"
	// DefaultBinDir holds the plugins, unless other directories are given.
	DefaultBinDir = "/opt/cni/bin"
)

// CNIPlugin manages the networks of one configuration directory. It is safe for concurrent use: calls for the same pod
// name run one at a time, and GC runs alone. No method changes its arguments.
type CNIPlugin interface {
	// Name returns [CNIPluginName].
	Name() string
	// GetDefaultNetworkName returns the name given at start, or else that of
	// the first usable file, or else "".
	GetDefaultNetworkName() string

	// SetUpPod brings the pod's lo up, and attaches all of its networks or none. It returns one result for each
	// network, in order.
	SetUpPod(network PodNetwork) ([]NetResult, error)
	// SetUpPodWithContext is SetUpPod. When ctx ends it kills the running
	// plugin, and still rolls back before it returns.
	SetUpPodWithContext(ctx context.Context, network PodNetwork) ([]NetResult, error)

	// TearDownPod detaches the named networks, or all of the pod's networks if none is named. It uses the configuration
	// and arguments that attached them. It continues after errors, returns them all, and may be repeated.
	TearDownPod(network PodNetwork) error
	// TearDownPodWithContext is TearDownPod, ended early by ctx.
	TearDownPodWithContext(ctx context.Context, network PodNetwork) error

	// GetPodNetworkStatus asks the plugins to check the pod's attachments, and returns their results. If the plugins
	// cannot answer, an interface passes if it is up and has its addresses.
	GetPodNetworkStatus(network PodNetwork) ([]NetResult, error)
	// GetPodNetworkStatusWithContext is GetPodNetworkStatus, ended early by ctx.
	GetPodNetworkStatusWithContext(ctx context.Context, network PodNetwork) ([]NetResult, error)

	// GC removes every attachment that belongs to none of validPods. It continues after errors.
	GC(ctx context.Context, validPods []*PodNetwork) error

	// Status returns an error if the default network cannot attach a pod. A plugin's own error is a [*types.Error].
	Status() error
	// StatusWithContext is Status, ended early by ctx.
	StatusWithContext(ctx context.Context) error

	// Shutdown stops watching for changes. It may be repeated.
	Shutdown() error
}

// PodNetwork describes a pod's sandbox and the networks that it wants.
type PodNetwork struct {
	// Name and Namespace identify the pod in Kubernetes.
	Name      string
	Namespace string
	// ID is the sandbox's ID. Plugins get it as the container ID.
	ID string
	// UID is the pod's UID, which its successive sandboxes share.
	UID string
	// NetNS is the path of the sandbox's network namespace.
	NetNS string
	// Networks lists the attachments. Empty means the default network.
	Networks []NetAttachment
	// RuntimeConfig holds the pod's own settings, by network name.
	RuntimeConfig map[string]RuntimeConfig
	// Aliases holds the pod's DNS names, by network name.
	Aliases map[string][]string
}

// NetAttachment is one interface of a pod.
type NetAttachment struct {
	// Name is the network's name.
	Name string
	// Ifname is the interface's name. Empty means the lowest free ethN.
	Ifname string
}

// NetResult is what the plugins made for one attachment.
type NetResult struct {
	// Result is in the CNI version of the network's configuration.
	Result types.Result
	NetAttachment
}

// RuntimeConfig holds one pod's settings for one network. IP and MAC go to
// every plugin in CNI_ARGS; the others to the plugins that declare the capability.
type RuntimeConfig struct {
	// IP asks for an address, written with no prefix length.
	IP string
	// MAC asks for a hardware address.
	MAC string
	// PortMappings is the capability "portMappings".
	PortMappings []PortMapping
	// Bandwidth is the capability "bandwidth".
	Bandwidth *BandwidthConfig
	// IpRanges is the capability "ipRanges": a set of ranges for each address.
	IpRanges [][]IpRange //nolint:revive // The name is part of the API.
	// CgroupPath is the capability "cgroupPath".
	CgroupPath string
	// PodAnnotations is the capability "io.kubernetes.cri.pod-annotations".
	PodAnnotations *map[string]string `json:"io.kubernetes.cri.pod-annotations,omitempty"`
}

// PortMapping publishes a pod's port on the host.
type PortMapping struct {
	HostPort      int32 `json:"hostPort"`
	ContainerPort int32 `json:"containerPort"`
	// Protocol is "tcp", "udp" or "sctp".
	Protocol string `json:"protocol"`
	// HostIP limits the mapping to one of the host's addresses.
	HostIP string `json:"hostIP"`
}

// IpRange is a subnet, or part of one, to take an address from.
type IpRange struct { //nolint:revive // The name is part of the API.
	Subnet     string `json:"subnet"`
	RangeStart string `json:"rangeStart,omitempty"`
	RangeEnd   string `json:"rangeEnd,omitempty"`
	Gateway    string `json:"gateway,omitempty"`
}

// BandwidthConfig limits a pod's traffic. Rates are in bits a second, bursts in bits.
type BandwidthConfig struct {
	IngressRate  uint64
	IngressBurst uint64
	EgressRate   uint64
	EgressBurst  uint64
}
