package traffic

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// NetworkPolicy has the fields of Kubernetes' kind that Suggest writes, and so prints none that is empty.
type NetworkPolicy struct {
	metav1.TypeMeta
	Metadata struct {
		Name        string            `json:"name"`
		Namespace   string            `json:"namespace"`
		Labels      map[string]string `json:"labels"`
		Annotations map[string]string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		PodSelector metav1.LabelSelector `json:"podSelector"`
		PolicyTypes []string             `json:"policyTypes"`
		Ingress     []rule               `json:"ingress,omitempty"`
		Egress      []rule               `json:"egress,omitempty"`
	} `json:"spec"`
}

type rule struct {
	From  []peer `json:"from,omitempty"`
	To    []peer `json:"to,omitempty"`
	Ports []port `json:"ports"`
}

type peer struct {
	Namespaces *metav1.LabelSelector `json:"namespaceSelector,omitempty"`
	Pods       *metav1.LabelSelector `json:"podSelector,omitempty"`
	Block      *block                `json:"ipBlock,omitempty"`
}

type block struct {
	CIDR netip.Prefix `json:"cidr"`
}

type port struct {
	Protocol string `json:"protocol"`
	Number   uint16 `json:"port"`
}

// mostAddresses is how many single addresses one port of a workload gets. More than that are the public.
const mostAddresses = 32

// side is a workload's peers in one direction, by port and by their JSON.
type side map[port]map[string]peer

type subject struct {
	Workload
	ingress, egress side
}

type member struct {
	Workload
	labels labels.Set
}

type suggester struct {
	namespace string
	workloads Workloads
	nodes     *Nodes
	subjects  map[string]*subject
	// selected has the workloads that the policies select, as subjects or as peers, and the labels of a pod of each.
	selected map[string]member
	remarks  map[string]bool
}

func (s *suggester) remark(format string, args ...any) {
	s.remarks[fmt.Sprintf(format, args...)] = true
}

func keyOf(value any) string {
	text, _ := json.Marshal(value) // Nothing here can fail to encode.
	return string(text)
}

// Suggest returns the policies that allow a namespace's flows and nothing else. The remarks say where they allow more, or less.
func Suggest(namespace string, records []agentapi.FlowRecord, workloads Workloads, nodes *Nodes, trial bool) (all []NetworkPolicy, remarks []string) {
	s := &suggester{namespace, workloads, nodes, map[string]*subject{}, map[string]member{}, map[string]bool{}}
	// A Service's own address is a server only until kube-proxy has its rules, and no policy sees it afterwards.
	services := map[netip.AddrPort]bool{}
	for _, r := range records {
		if r.Service != "" && nodes.names[r.Dialled.Addr()] == "" {
			services[r.Dialled] = true
		}
	}
	for _, r := range records {
		if !r.Allowed || r.Network != "" || r.From.Address == r.To.Address || services[netip.AddrPortFrom(r.To.Address, r.Port)] {
			continue
		}
		// A node that translates a connection on its way sees another peer than the policy at the far end does.
		if r.ClientHere {
			s.allow(r, true)
		}
		// A node can always reach its own pods.
		if r.ServerHere && !r.FromNode {
			s.allow(r, false)
		}
		if r.ServerHere && !r.ClientHere && r.From.Pod == "" && r.Service != "" {
			s.allowNode(r)
		}
	}
	s.remarkOverlaps()
	names := map[string]bool{}
	newPolicy := func(name string) (p NetworkPolicy) {
		p.APIVersion, p.Kind, p.Metadata.Namespace = "networking.k8s.io/v1", "NetworkPolicy", namespace
		// The annotation is there in either case, so that applying one output replaces the other's.
		p.Metadata.Labels, p.Metadata.Annotations = map[string]string{"cleat.suggested": "true"}, map[string]string{"cleat.trial": fmt.Sprint(trial)}
		name = strings.TrimRight("suggested-"+notInNames.ReplaceAllString(strings.ToLower(name[:min(len(name), 200)]), "-"), "-")
		p.Metadata.Name = name
		for i := 2; names[p.Metadata.Name]; i++ {
			p.Metadata.Name = fmt.Sprint(name, "-", i)
		}
		names[p.Metadata.Name], p.Spec.PolicyTypes = true, []string{"Ingress", "Egress"}
		return p
	}
	deny := newPolicy("default-deny")
	for _, key := range slices.SortedFunc(maps.Keys(s.subjects), func(a, b string) int {
		return cmp.Or(cmp.Compare(s.subjects[a].Name, s.subjects[b].Name), cmp.Compare(a, b))
	}) {
		one := s.subjects[key]
		p := newPolicy(one.Name)
		p.Spec.PodSelector, p.Spec.Ingress, p.Spec.Egress = *one.Selector, s.rules(one, false), s.rules(one, true)
		all = append(all, p)
	}
	// kubectl applies them in order, so nothing is denied before all is allowed.
	return append(all, deny), slices.Sorted(maps.Keys(s.remarks))
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// allowNode is for a connection that the server's own node has made or taken through a Service. Once the Service's pod is on
// another node, such a connection comes from one of the first node's addresses.
func (s *suggester) allowNode(r agentapi.FlowRecord) {
	for _, address := range s.nodes.addresses[r.Node] {
		if address.Is4() == r.To.Address.Is4() {
			r.From = agentapi.End{Address: address}
			s.allow(r, false)
		}
	}
}

// workloadOf is Workloads.Of for an end that the policies will select.
func (s *suggester) workloadOf(end agentapi.End, podLabels map[string]string) (Workload, bool) {
	workload, isPod := s.workloads.Of(end, podLabels)
	if workload.Selector != nil {
		s.selected[workload.String()+keyOf(workload.Selector)] = member{workload, podLabels}
	}
	return workload, isPod
}

// remarkOverlaps finds the selectors that also match another workload's pods.
func (s *suggester) remarkOverlaps() {
	others := map[string][]member{}
	for _, one := range s.selected {
		others[one.Namespace] = append(others[one.Namespace], one)
	}
	for namespace := range others {
		for _, one := range s.workloads[namespace] {
			others[namespace] = append(others[namespace], member{one, one.Selector.MatchLabels})
		}
	}
	for _, one := range s.selected {
		matcher, err := metav1.LabelSelectorAsSelector(one.Selector)
		for _, other := range others[one.Namespace] {
			if err == nil && other.Name != one.Name && matcher.Matches(other.labels) {
				s.remark("The selector of %s also matches %s, which is allowed the same.", one.Workload, other.Workload)
			}
		}
	}
}

func (s *suggester) allow(r agentapi.FlowRecord, egress bool) {
	own, ownLabels, other, otherLabels := r.To, r.ToLabels, r.From, r.FromLabels
	if egress {
		own, ownLabels, other, otherLabels = other, otherLabels, own, ownLabels
	}
	if namespace, _, isPod := podOf(own); !isPod || namespace != s.namespace {
		return
	}
	// Any other pod could get that address next.
	if other.Pod == "" && s.nodes.isPodAddress(other.Address) {
		s.remark("Some peers were pods that had only just started or gone, and have no name. They are not allowed by their addresses.")
		return
	}
	workload, _ := s.workloadOf(own, ownLabels)
	switch {
	case r.Protocol.Number() == 0:
		s.remark("NetworkPolicy has no rule for the protocol %s, so that traffic of %s is not allowed.", r.Protocol, workload)
		return
	case workload.Selector == nil:
		s.remark("Pod %s has no lasting label, so its connections are allowed for all pods of the namespace.", own.Pod)
		workload = Workload{Namespace: s.namespace, Name: "all-pods", Selector: new(metav1.LabelSelector)}
	}
	key := keyOf(workload.Selector)
	if s.subjects[key] == nil {
		s.subjects[key] = &subject{workload, side{}, side{}}
	}
	peers, at := s.subjects[key].side(egress), port{strings.ToUpper(string(r.Protocol)), r.Port}
	if peers[at] == nil {
		peers[at] = map[string]peer{}
	}
	found := s.peerOf(other, otherLabels)
	peers[at][keyOf(found)] = found
}

func (s *subject) side(egress bool) side {
	if egress {
		return s.egress
	}
	return s.ingress
}

func (s *suggester) peerOf(end agentapi.End, podLabels map[string]string) (found peer) {
	workload, isPod := s.workloadOf(end, podLabels)
	if !isPod {
		if s.nodes.names[end.Address] != "" {
			s.remark("Some peers are nodes, as with node ports and pods that use their node's network. Only the nodes that were seen are allowed, " +
				"and a node port's clients only where they were seen, so widen those ipBlocks.")
		} else if end.Name != "" {
			s.remark("The addresses of %s can change. A ClusterNetworkPolicy can allow that name instead.", end.Name)
		}
		return peer{Block: &block{netip.PrefixFrom(end.Address, end.Address.BitLen())}}
	}
	if found.Pods = workload.Selector; found.Pods == nil {
		s.remark("Pod %s has no lasting label, so all pods of its namespace are allowed in its place.", end.Pod)
		found.Pods = new(metav1.LabelSelector)
	}
	if workload.Namespace != s.namespace {
		found.Namespaces = &metav1.LabelSelector{MatchLabels: map[string]string{"kubernetes.io/metadata.name": workload.Namespace}}
	}
	return found
}

// rules has one rule for all the ports that have the same peers.
func (s *suggester) rules(of *subject, egress bool) (all []rule) {
	byPort, ruleOf := of.side(egress), map[string]int{}
	for _, at := range slices.SortedFunc(maps.Keys(byPort), func(a, b port) int {
		return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.Protocol, b.Protocol))
	}) {
		var peers, blocks []peer
		for _, key := range slices.Sorted(maps.Keys(byPort[at])) {
			if one := byPort[at][key]; one.Block != nil {
				blocks = append(blocks, one)
			} else {
				peers = append(peers, one)
			}
		}
		if len(blocks) > mostAddresses {
			s.remark("%s has had more than %d addresses as peers on port %d/%s, so any address is allowed there.", of, mostAddresses, at.Number, at.Protocol)
			peers, blocks = nil, nil
		}
		peers = append(peers, blocks...)
		i, known := ruleOf[keyOf(peers)]
		if !known {
			i, all = len(all), append(all, rule{From: peers})
			if ruleOf[keyOf(peers)] = i; egress {
				all[i] = rule{To: peers}
			}
		}
		all[i].Ports = append(all[i].Ports, at)
	}
	return all
}
