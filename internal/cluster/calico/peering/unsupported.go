package peering

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// Problem is a field that Cleat does not honour.
type Problem struct {
	// Object is a kind and a name.
	Object, Text string
	// AsInCalico says that Calico does not honour it either.
	AsInCalico bool
}

func (p Problem) String() string { return p.Object + ": " + p.Text }

// Unsupported returns the problems of all nodes.
func (o Objects) Unsupported() (problems []Problem) {
	for _, one := range o.Configurations {
		problems = append(problems, checkConfiguration(one)...)
	}
	used := map[string]bool{}
	for _, one := range o.Peers {
		problems = append(problems, checkPeer(one, o.Filters)...)
		for _, name := range one.Spec.Filters {
			used[name] = true
		}
	}
	for _, one := range o.Filters {
		if used[one.Meta.Name] {
			problems = append(problems, checkFilter(one)...)
		}
	}
	return problems
}

// MayIsolateNodes reports whether some nodes may have no session, while others peer with a router.
func (o Objects) MayIsolateNodes() bool {
	global, _ := named(o.Configurations, globalName)
	return !global.Spec.hasMesh() && len(o.Peers) > 0 && !slices.ContainsFunc(o.Peers, func(one calico.Object[Peer]) bool {
		return one.Spec.Node == "" && (one.Spec.NodeSelector == "" || one.Spec.NodeSelector == "all()")
	})
}

// Passwords lists where the passwords of all nodes' sessions are.
func (o Objects) Passwords() (all []Password) {
	add := func(where *Password) {
		if where != nil && where.SecretKeyRef.Name != "" && !slices.Contains(all, *where) {
			all = append(all, *where)
		}
	}
	global, _ := named(o.Configurations, globalName)
	add(global.Spec.NodeMeshPassword)
	for _, one := range o.Peers {
		add(one.Spec.Password)
	}
	return all
}

const globalName = "default"

// nodeOf returns the node that a BGPConfiguration is for.
func nodeOf(one calico.Object[Configuration]) (node string, isPerNode bool) {
	return strings.CutPrefix(one.Meta.Name, "node.")
}

// faults collects what is wrong with one object.
type faults []Problem

func (f *faults) add(when bool, format string, args ...any) {
	if when {
		*f = append(*f, Problem{Text: fmt.Sprintf(format, args...)})
	}
}

func (f *faults) addAsInCalico(when bool, format string, args ...any) {
	if f.add(when, format, args...); when {
		(*f)[len(*f)-1].AsInCalico = true
	}
}

func (f *faults) unknown(fields []string) {
	for _, field := range fields {
		f.add(true, "the field %s is not supported", field)
	}
}

func (f *faults) choice(field, value string, allowed ...string) {
	f.add(!isOneOf(value, allowed...), "%s is %.40q, but only %s are supported", field, value, strings.Join(allowed, ", "))
}

// isOneOf also accepts the empty value of a field that is not set.
func isOneOf(value string, allowed ...string) bool {
	return value == "" || slices.Contains(allowed, value)
}

func describe[S any](kind string, one calico.Object[S], found faults) []Problem {
	if one.Err != nil {
		found = faults{{Text: fmt.Sprint("it cannot be read: ", one.Err)}}
	}
	for i := range found {
		found[i].Object = kind + " " + one.Meta.Name
	}
	return found
}

func checkConfiguration(one calico.Object[Configuration]) []Problem {
	var found faults
	spec := one.Spec
	found.unknown(spec.unknown)
	found.choice("bindMode", spec.BindMode, "None", "NodeIP")
	found.choice("serviceLoadBalancerAggregation", spec.ServiceLoadBalancerAggregation, "Enabled", "Disabled")
	found.add(spec.LocalWorkloadPeeringIPV4 != "", "localWorkloadPeeringIPV4 is not supported, since Cleat does not peer with pods")
	found.add(spec.LocalWorkloadPeeringIPV6 != "", "localWorkloadPeeringIPV6 is not supported, since Cleat does not peer with pods")
	found.add(spec.NodeMeshMaxRestartTime > maxRestartTime, "nodeMeshMaxRestartTime is over BGP's limit of %ds", maxRestartTime)
	for _, advertisement := range spec.PrefixAdvertisements {
		_, bad := spec.resolve(advertisement.Communities)
		found.addAsInCalico(len(bad) > 0, "prefixAdvertisements has %q, which are neither communities nor the names of any", bad)
	}
	if _, isPerNode := nodeOf(one); isPerNode {
		// The API server fills in serviceLoadBalancerAggregation by itself.
		allowed := []string{"", "listenPort", "communities", "prefixAdvertisements", "logSeverityScreen", "serviceLoadBalancerAggregation"}
		for field, value := range reflect.ValueOf(spec).Fields() {
			name := field.Tag.Get("json")
			found.addAsInCalico(!slices.Contains(allowed, name) && !value.IsZero(), "%s has effect only in the BGPConfiguration named default", name)
		}
	} else {
		found.addAsInCalico(one.Meta.Name != globalName, "it has no effect unless it is named default or node.NAME")
	}
	return describe("BGPConfiguration", one, found)
}

func checkPeer(one calico.Object[Peer], filters []calico.Object[Filter]) []Problem {
	var found faults
	spec, addr := one.Spec, one.Spec.PeerIP.Addr()
	found.unknown(spec.unknown)
	found.choice("nextHopMode", string(spec.NextHopMode), "Auto", "Self", "Keep")
	found.choice("sourceAddress", spec.SourceAddress, "UseNodeIP", "None")
	found.choice("reversePeering", spec.ReversePeering, "Auto", "Manual")
	found.add(spec.MaxRestartTime > maxRestartTime, "maxRestartTime is over BGP's limit of %ds", maxRestartTime)
	switch {
	case spec.LocalWorkloadSelector != "":
		found.add(true, "localWorkloadSelector is not supported, since Cleat does not peer with pods")
	case spec.PeerSelector != "":
		const alone = "%s has no effect beside peerSelector"
		found.addAsInCalico(addr.IsValid(), alone, "peerIP")
		found.addAsInCalico(spec.ASNumber != 0, alone, "asNumber")
		found.addAsInCalico(spec.LocalASNumber != 0, alone, "localASNumber")
		found.addAsInCalico(spec.ReachableBy.IsValid(), alone, "reachableBy")
	case !addr.IsValid():
		found.addAsInCalico(true, "it has neither peerIP nor peerSelector")
	default:
		found.addAsInCalico(spec.ReachableBy.IsValid() && spec.ReachableBy.Is4() != addr.Is4(), "reachableBy is not of peerIP's address family")
	}
	for _, name := range spec.Filters {
		_, exists := named(filters, name)
		found.addAsInCalico(!exists, "its BGPFilter %s does not exist, and so filters nothing", name)
	}
	return describe("BGPPeer", one, found)
}

func checkFilter(one calico.Object[Filter]) []Problem {
	var found faults
	spec := one.Spec
	found.unknown(spec.unknown)
	lists := []string{"importV4", "exportV4", "importV6", "exportV6"}
	for list, rules := range [][]Rule{spec.ImportV4, spec.ExportV4, spec.ImportV6, spec.ExportV6} {
		for i, rule := range rules {
			effect := map[bool]string{true: "accepts nothing", false: "may reject more"}[rule.Action == Accept]
			for _, fault := range rule.faults() {
				found.add(true, "%s[%d] %s: %s", lists[list], i, effect, fault.Text)
			}
		}
	}
	return describe("BGPFilter", one, found)
}

var (
	operators = []string{"Equal", "NotEqual", "In", "NotIn"}
	peerTypes = []string{"iBGP", "eBGP"}
)

func (r Rule) faults() (found faults) {
	found.unknown(r.unknown)
	found.add(r.Action != Accept && r.Action != Reject, "action is %.40q, not Accept or Reject", r.Action)
	found.choice("matchOperator", r.MatchOperator, operators...)
	found.choice("source", r.Source, "RemotePeers")
	found.choice("peerType", r.PeerType, peerTypes...)
	found.add(r.CIDR.IsValid() && r.MatchOperator == "", "cidr needs a matchOperator")
	found.add(len(r.Communities.Values) > 1, "communities can have only one value")
	// GoBGP prepends one AS number at a time, and would test the changed path for the next.
	found.add(len(r.ASPathPrefix) > 0 && len(slices.Compact(r.term().Prepend)) > 1,
		"asPathPrefix is not supported together with a prependASPath of different AS numbers")
	return found
}
