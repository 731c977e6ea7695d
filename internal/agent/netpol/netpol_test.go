package netpol

import (
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

func TestOnlyAnExplicitFlagChangesTheMode(t *testing.T) {
	cluster := agent.Options{Kubernetes: true, AnnotationPrefix: "blue"}
	auditing := &ledger.PolicyMode{Overlay: "blue", Audit: true}
	for name, test := range map[string]struct {
		flags      options
		shared     agent.Options
		last, want *ledger.PolicyMode
	}{
		"a new node":               {options{}, cluster, nil, nil},
		"turned on":                {options{on: true, audit: true}, cluster, nil, auditing},
		"no flag":                  {options{}, cluster, auditing, auditing},
		"no flag, and no overlay":  {options{}, cluster, &ledger.PolicyMode{Audit: true}, auditing},
		"the flag ends an audit":   {options{on: true}, cluster, auditing, &ledger.PolicyMode{Overlay: "blue"}},
		"turned off":               {options{off: true}, cluster, auditing, nil},
		"another overlay's policy": {options{}, cluster, &ledger.PolicyMode{Overlay: "green"}, nil},
		"an agent on etcd":         {options{}, agent.Options{AnnotationPrefix: "blue"}, auditing, nil},
		"the uninstaller":          {options{on: true}, agent.Options{Kubernetes: true, Uninstall: true}, auditing, nil},
	} {
		if got := test.flags.wantedMode(&test.shared, test.last); !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

func TestWaysToNameAnEnd(t *testing.T) {
	for word, want := range map[string]struct{ pod, kindPod, service string }{
		"DB":                        {"default/db", "/", "default/db"},
		"shop/db":                   {"shop/db", "/", "shop/db"},
		"pod/db":                    {"pod/db", "default/db", "pod/db"},
		"pods/shop/db":              {"pods/shop/db", "shop/db", "pods/db"},
		"svc/db":                    {"svc/db", "/", "default/db"},
		"service/shop/db":           {"service/shop/db", "/", "shop/db"},
		"db.shop":                   {"default/db.shop", "/", "shop/db"},
		"db.shop.svc.cluster.local": {"default/db.shop.svc.cluster.local", "/", "shop/db"},
		"www.example.org":           {"default/www.example.org", "/", "default/www.example.org"},
	} {
		s, name := parseSubject(word), func(pod ledger.Pod) string { return pod.Namespace + "/" + pod.Name }
		if name(s.pod) != want.pod || name(s.kindPod) != want.kindPod || s.namespace+"/"+s.name != want.service {
			t.Errorf("%s: got %+v, want %+v", word, s, want)
		}
	}
	if got := parseSubject("::ffff:10.0.0.1").address; got != netip.MustParseAddr("10.0.0.1") {
		t.Errorf("a mapped address is read as %v", got)
	}
}

func TestAnUnrecordedPodCannotTakeANeighboursAddress(t *testing.T) {
	start := time.Now()
	pod := func(seenAfter time.Duration, cached bool, mac byte, hosts ...byte) *unrecordedLink {
		l := &unrecordedLink{First: start.Add(seenAfter), Cached: cached}
		l.MACs = []net.HardwareAddr{{2, 0, 0, 0, 0, mac}}
		for _, host := range hosts {
			l.Addresses = append(l.Addresses, netip.AddrFrom4([4]byte{10, 0, 0, host}))
		}
		return l
	}
	for name, test := range map[string]struct {
		pods []*unrecordedLink
		want string
	}{
		"no conflict":     {[]*unrecordedLink{pod(0, false, 1, 1), pod(0, false, 2, 2)}, "[10.0.0.1] 1; [10.0.0.2] 1; "},
		"the first wins":  {[]*unrecordedLink{pod(0, false, 1, 1), pod(time.Minute, false, 2, 1)}, "[10.0.0.1] 1; [] 1; "},
		"the cache wins":  {[]*unrecordedLink{pod(0, false, 1, 1), pod(time.Minute, true, 2, 1)}, "[] 1; [10.0.0.1] 1; "},
		"seen together":   {[]*unrecordedLink{pod(0, false, 1, 1, 2), pod(time.Second, false, 2, 2)}, "[10.0.0.1] 1; [10.0.0.2] 1; "},
		"nothing to tell": {[]*unrecordedLink{pod(0, false, 1, 1), pod(0, false, 2, 1)}, "[] 1; [] 1; "},
		"a copied MAC":    {[]*unrecordedLink{pod(0, true, 1, 1), pod(0, false, 1, 2)}, "[10.0.0.1] 1; [10.0.0.2] 0; "},
	} {
		got := ""
		for _, one := range test.pods {
			l := one.withoutConflicts(test.pods)
			got += fmt.Sprintf("%v %d; ", l.Addresses, len(l.MACs))
		}
		if got != test.want {
			t.Errorf("%s: the addresses and numbers of MACs are %q, want %q", name, got, test.want)
		}
	}
}

func TestTheDropLogKeepsTheLatestInOrder(t *testing.T) {
	e := &enforcer{cluster: policy.NewCluster("node")}
	for port := range uint16(maxDrops + 10) {
		packet := enforce.DeniedPacket{Reason: string(policy.Ingress)}
		packet.Port = port
		e.recordDrop(packet)
	}
	all := e.drops.after(0)
	if len(all) != maxDrops || all[0].Port != 10 {
		t.Fatalf("it has %d drops, from port %d", len(all), all[0].Port)
	}
	for i, drop := range all[:20] {
		if rest := e.drops.after(drop.Serial); len(rest) != maxDrops-i-1 {
			t.Fatalf("%d drops follow number %d", len(rest), i)
		}
	}
}
