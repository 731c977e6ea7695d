package preflight

import (
	"context"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// felixKey says what becomes of one of Felix's settings.
type felixKey struct {
	name string
	// variable is what follows FELIX_ in the environment, if that is not the name.
	variable string
	// followed says that the agent reads the key from FelixConfiguration. defaults are the values that equal none.
	followed bool
	defaults []string
	// same are the values with which Felix does what Cleat does.
	same []string
	// level and instead describe any other value. instead is empty if Cleat follows them all.
	level   level
	instead string
}

func followed(name string, defaults ...string) felixKey {
	return felixKey{name: name}.read(defaults...)
}

func (k felixKey) read(defaults ...string) felixKey {
	k.followed, k.defaults = true, defaults
	return k
}

func fixed(level level, name, instead string, same ...string) felixKey {
	return felixKey{name: name, level: level, instead: instead, same: same}
}

func (k felixKey) as(variable string) felixKey {
	k.variable = variable
	return k
}

const (
	noEBPF      = "Cleat does not replace Calico's eBPF mode; go back to iptables or nftables, and to kube-proxy, first"
	noWireGuard = "Cleat does not speak Calico's WireGuard, and would send pods' traffic in the clear; turn it off first"
	noVPP       = "Cleat replaces only Calico's iptables and nftables data planes"
	policyOnly  = "Calico enforces policy on another plugin's network here, and Cleat cannot do only that"
	acceptsHere = "traffic that policy allows goes on to the host's own firewall"
)

const hostAction = "defaultEndpointToHostAction"

var felixKeys = []felixKey{
	followed("vxlanVNI", "4096"),
	followed("vxlanPort", "4789"),
	followed("vxlanMTU", "0"),
	followed("vxlanMTUV6", "0"),
	followed("ipipMTU", "0").as("IPINIPMTU"),
	followed("externalNodesList").as("EXTERNALNODESCIDRLIST"),
	followed("failsafeInboundHostPorts"),
	followed("failsafeOutboundHostPorts"),
	followed("ipipEnabled").as("IPINIPENABLED"),
	followed("vxlanEnabled"),
	followed("programClusterRoutes", "Disabled", "EnabledIPIPOnly"),
	followed(hostAction, "Accept"),
	followed("nodeSelector"),
	followed("featureDetectOverride"),
	followed("nftablesMode", "Auto"),

	fixed(refused, "bpfEnabled", noEBPF, "false"),
	fixed(refused, "wireguardEnabled", noWireGuard, "false"),
	fixed(refused, "wireguardEnabledV6", noWireGuard, "false"),
	fixed(refused, "useInternalDataplaneDriver", noVPP, "true"),
	fixed(refused, "interfacePrefix", policyOnly, "cali"),
	fixed(refused, "routeSource", "Cleat routes only by Calico's own address blocks", "CalicoIPAM"),
	fixed(refused, "datastoreType", noEtcd, "kubernetes"),
	fixed(stopsTakeover, "sidecarAccelerationEnabled", "Felix's eBPF programs for that would stay loaded; turn it off first", "false"),
	fixed(stopsTakeover, "deviceRouteProtocol", "Cleat could not tell Felix's routes from the pods' and the host's; unset it first", "3"),

	fixed(differs, "floatingIPs", "Cleat has no floating addresses", "Disabled"),
	fixed(differs, "workloadSourceSpoofing", "a pod can send only from its own addresses", "Disabled"),
	fixed(differs, "allowIPIPPacketsFromWorkloads", "pods cannot send packets of the nodes' tunnel", "false"),
	fixed(differs, "allowVXLANPacketsFromWorkloads", "pods cannot send packets of the nodes' tunnel", "false"),
	fixed(differs, "mtuIfacePattern", "the MTU follows from the link that has the node's address"),
	fixed(differs, "natOutgoingAddress", "masquerade uses the address of the link that a packet leaves by"),
	fixed(differs, "natPortRange", "masquerade uses any source port"),
	fixed(differs, "natOutgoingExclusions", "traffic to nodes is masqueraded, unless the chart's masquerade.exempt has their subnets", "IPPoolsOnly"),
	fixed(differs, "iptablesNATOutgoingInterfaceFilter", "masquerade applies on every link"),
	fixed(differs, "iptablesFilterDenyAction", "denied packets are dropped, with no answer", "Drop"),
	fixed(differs, "nftablesFilterDenyAction", "denied packets are dropped, with no answer", "Drop"),
	fixed(differs, "iptablesFilterAllowAction", acceptsHere, "Accept", "Return"),
	fixed(differs, "iptablesMangleAllowAction", acceptsHere, "Accept", "Return"),
	fixed(differs, "nftablesFilterAllowAction", acceptsHere, "Accept", "Return"),
	fixed(differs, "nftablesMangleAllowAction", acceptsHere, "Accept", "Return"),
	fixed(differs, "chainInsertMode", "policy is in a table of its own, which no other rule can bypass", "Insert").read("Insert"),
	fixed(differs, "serviceLoopPrevention", "packets for an unused Service address are dropped, and not rejected", "Drop", "Disabled").read("Drop"),
	fixed(differs, "awsSrcDstCheck", "Cleat does not call AWS, so turn the source/destination check off for new nodes yourself", "DoNothing"),
	fixed(differs, "ipForwarding", "Cleat turns forwarding on", "Enabled"),
	fixed(differs, "routeSyncDisabled", "Cleat writes the routes", "false"),
	fixed(differs, "localSubnetL2Reachability", "the node does not answer ARP and NDP for pods and load balancers", "Disabled"),
	fixed(differs, "istioAmbientMode", "Cleat does not mark Istio's packets", "Disabled"),
	fixed(differs, "nftablesFlowTableOffload", "Cleat uses no flow table", "Disabled"),
	fixed(differs, "policySyncPathPrefix", "no sidecar gets policies from Cleat"),
	fixed(differs, "prometheusMetricsEnabled", "the agent has metrics of its own, at the chart's health.address", "false"),
	fixed(differs, "flowLogsGoldmaneServer", "Goldmane and Whisker get no flows from Cleat's nodes; see `cleat drops`"),
	fixed(differs, "flowLogsLocalReporter", "Cleat has no flow logs; see `cleat drops`", "Disabled"),
}

// felixOwn matches the keys that tune Felix's process, say how it writes its rules, or only matter with a refused feature.
var felixOwn = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)^(bpf|wireguard|typha|debug|health|prometheus|flowLogs|usageReporting|reporting|endpointReporting|` +
		`endpointStatus|windows|go[GM]|logSeverity|logFilePath|logDebug|feature|routeTableRange|iptablesLock|iptablesPostWrite|dataplane|` +
		`xdp|genericXDP|istioDSCP|cgroupV2Path$|netlinkTimeout|maxIpsetSize$|iptablesBackend$|` +
		`interfaceExclude$|ipv6Support$|requireMTUFile$|felixHostname$)|(RefreshInterval|MarkMask)$`)
})

func emptyOrAmong(value string, values []string) bool {
	return value == "" || slices.ContainsFunc(values, func(one string) bool { return strings.EqualFold(one, value) })
}

// differsWith reports whether Cleat does something else than Felix with that value.
func (k felixKey) differsWith(value string) bool {
	return k.instead != "" && !emptyOrAmong(value, k.same)
}

// equal reports whether two values of a followed key mean the same.
func (k felixKey) equal(a, b string) bool {
	return strings.EqualFold(a, b) || emptyOrAmong(a, k.defaults) && emptyOrAmong(b, k.defaults)
}

// findFelixKey takes a key's name, or that of its variable without FELIX_.
func findFelixKey(name string) (_ felixKey, known bool) {
	i := slices.IndexFunc(felixKeys, func(k felixKey) bool { return strings.EqualFold(k.name, name) || k.variable == name })
	if i < 0 {
		return felixKey{level: differs, instead: "Cleat has no such setting"}, false
	}
	return felixKeys[i], true
}

// plain returns a JSON value as a variable would have it.
func plain(value json.RawMessage) (text string) {
	if json.Unmarshal(value, &text) != nil {
		return string(value)
	}
	return text
}

func (s *survey) felixConfigurations(ctx context.Context) error {
	return each(ctx, s, calico.Path("felixconfigurations", ""), "", func(config calico.Object[calico.Felix]) {
		if config.Meta.Name == "default" {
			s.felix = config.Spec
		} else {
			s.felixOverrides = append(s.felixOverrides, config)
		}
		s.felixConfiguration(config)
	})
}

func (r *report) felixConfiguration(config calico.Object[calico.Felix]) {
	object := "FelixConfiguration " + config.Meta.Name
	if config.Err != nil {
		r.add(refused, object, "%v", config.Err)
	}
	var own []string
	for _, name := range slices.Sorted(maps.Keys(config.Spec)) {
		switch key, known := findFelixKey(name); {
		case name == "ipv6Support": // Host endpoints follow it.
		case !known && felixOwn().MatchString(name):
			own = append(own, name)
		case key.differsWith(plain(config.Spec[name])):
			r.add(key.level, object, "%s is %.80s: %s", name, plain(config.Spec[name]), key.instead)
		}
	}
	if len(own) > 0 {
		r.add(unused, object, "%s", strings.Join(own, ", "))
	}
}

// felixAnnotations refuses the annotations that outrank a FelixConfiguration's spec in Felix, since the agent does not read them.
func (s *survey) felixAnnotations(ctx context.Context) error {
	type metadata struct {
		Name        string
		Annotations map[string]string
	}
	return each(ctx, s, calico.Path("felixconfigurations", ""), "", func(config struct{ Metadata metadata }) {
		// Calico's own API keeps an object's annotations within this one. Felix skips an object where that is damaged.
		var inner metadata
		_ = json.Unmarshal([]byte(config.Metadata.Annotations["projectcalico.org/metadata"]), &inner)
		for _, annotations := range []map[string]string{config.Metadata.Annotations, inner.Annotations} {
			for _, annotation := range slices.Sorted(maps.Keys(annotations)) {
				if name, found := strings.CutPrefix(annotation, "config.projectcalico.org/"); found {
					s.add(refused, "FelixConfiguration "+config.Metadata.Name,
						"the annotation %s overrules the spec, and Cleat reads only that; move %s there, or remove it", annotation, name)
				}
			}
		}
	})
}

// felixVariable checks one of calico-node's variables that begin with FELIX_. They outrank FelixConfiguration, and the agent
// does not see them. It reports whether the variable is only for Felix's process.
func (s *survey) felixVariable(object, variable, value string) (own bool) {
	name := strings.TrimPrefix(variable, "FELIX_")
	key, known := findFelixKey(name)
	if !known && felixOwn().MatchString(name) {
		return true
	} else if key.differsWith(value) {
		s.add(key.level, object, "%s is %.80s: %s", variable, value, key.instead)
	}
	if !key.followed || value == "" {
		return false
	}
	if !key.equal(plain(s.felix[key.name]), value) {
		s.add(refused, object, "%s is %.80s, and Cleat reads only FelixConfiguration; move the value to its key %s", variable, value, key.name)
	}
	for _, config := range s.felixOverrides {
		if stored := plain(config.Spec[key.name]); stored != "" && !key.equal(stored, value) {
			s.add(refused, "FelixConfiguration "+config.Meta.Name,
				"%s is %.80s, which calico-node's %s overrules, and Cleat would follow; remove the key", key.name, stored, variable)
		}
	}
	return false
}
