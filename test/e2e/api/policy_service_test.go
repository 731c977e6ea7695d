//go:build e2e

package api

import (
	"fmt"
	"strings"
	"testing"
)

// addService makes one with an endpoint for each pod, whose ports 8080 and 8081 lead to 80 and 81. It returns its cluster IP.
func (s *site) addService(name string, spec object, pods ...*workload) string {
	s.Helper()
	if spec["ports"] == nil {
		spec["ports"] = []object{{"name": "open", "port": 8080}, {"name": "closed", "port": 8081}}
	}
	path := "/api/v1/namespaces/" + s.namespace + "/services"
	must(server.Create(path, object{"metadata": object{"name": name}, "spec": spec}))
	s.Cleanup(func() { _ = server.Delete(path + "/" + name) })
	var endpoints []object
	for _, w := range pods {
		endpoints = append(endpoints, object{"addresses": w.end.Addresses[:1], "nodeName": w.node.name})
	}
	must(server.Create("/apis/discovery.k8s.io/v1/namespaces/"+s.namespace+"/endpointslices", object{
		"metadata": object{"name": name, "labels": labels{"kubernetes.io/service-name": name}}, "addressType": "IPv4", "endpoints": endpoints,
		"ports": []object{{"name": "open", "port": 80}, {"name": "closed", "port": 81}},
	}))
	var made struct{ Spec struct{ ClusterIP string } }
	must(server.Get(path+"/"+name, &made))
	return made.Spec.ClusterIP
}

// test/e2e compares these verdicts with kube-proxy's packets.
func TestPolicyExplainsAServiceByItsEndpoints(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	sealed := n.launch("sealed")
	address := s.addService("data", object{}, db)
	s.addService("mixed", object{}, db, sealed)
	s.addService("empty", object{})
	s.addService("headless", object{"clusterIP": "None"}, db)
	s.addService("alias", object{"type": "ExternalName", "externalName": "db.example"})
	s.addService("public", object{"externalIPs": []string{"198.51.100.7"}}, db)
	s.addService("balanced", object{"type": "LoadBalancer"}, db)
	must(server.Patch("/api/v1/namespaces/"+s.namespace+"/services/balanced/status", object{"status": object{"loadBalancer": object{
		"ingress": []object{{"ip": "198.51.100.8", "ipMode": "VIP"}, {"ip": "198.51.100.9", "ipMode": "Proxy"}},
	}}}))
	s.addService("guarded", object{"type": "LoadBalancer", "loadBalancerSourceRanges": []string{" 203.0.113.0/24"}}, db)
	must(server.Patch("/api/v1/namespaces/"+s.namespace+"/services/guarded/status", object{"status": object{"loadBalancer": object{
		"ingress": []object{{"ip": "198.51.100.10"}},
	}}}))
	explain := func(to, port string) string {
		return n.Cleat(fmt.Sprintf("explain %s %s %s 2>&1 || echo exit $?", web, to, port))
	}

	for _, word := range []string{address, "svc/" + s.namespace + "/data", s.namespace + "/Data", "data." + s.namespace, "data." + s.namespace + ".svc.cluster.local."} {
		s.equal("the answer for "+word, explain(word, "8080"), fmt.Sprintf(`allowed: %[1]s/web (%[2]s2) -> %[1]s/db (%[2]s3) 80/tcp
  via      Service %[1]s/data (%[3]s:8080)
  egress   allowed  policy %[1]s/clients, egress rule 1
  ingress  allowed  policy %[1]s/db, ingress rule 1`, s.namespace, n.subnet, address))
	}
	for question, words := range map[string][]string{
		address + " 8081":                 {"denied: ", "81/tcp", "exit 1"},
		address + " 8080/udp":             {"has no port 8080/udp; it has [8080/tcp 8081/tcp]", "exit 1"},
		"198.51.100.7 8081":               {"denied: ", "via      Service " + s.namespace + "/public", "exit 1"},
		"198.51.100.8 8081":               {"denied: ", "/balanced", "exit 1"},
		"198.51.100.9 8081":               {"allowed: ", "it is not on the pod network"},
		"198.51.100.10 8080":              {"loadBalancerSourceRanges", "kube-proxy drops", "exit 1"},
		s.namespace + "/guarded 8080":     {"allowed: ", "/db ("},
		"pod/" + s.namespace + "/db 81":   {"denied: ", "/db (", "exit 1"},
		n.subnet + "99 80":                {"no pod has this address"},
		"198.51.100.7 22":                 {"allowed: ", "it is not on the pod network"},
		s.namespace + "/mixed 8080":       {"allowed: ", "/db (", "denied: ", "/sealed (", "exit 1"},
		s.namespace + "/empty 8080":       {"has no ready endpoint", "exit 1"},
		s.namespace + "/headless 81":      {"denied: ", "/db (", "exit 1"},
		s.namespace + "/alias 80":         {"another name for db.example", "exit 1"},
		"svc/" + s.namespace + "/none 80": {`no Service "none" in namespace "` + s.namespace, "exit 1"},
	} {
		to, port, _ := strings.Cut(question, " ")
		s.requireIn(explain(to, port), words...)
	}

	defer n.cutOff(closedPort)()
	s.requireIn(explain(address, "8081"), "unknown: ", "exit 1", "If that is a Service's address or port, its endpoints decide instead")
	s.requireIn(explain("data."+s.namespace, "8081"), "could not list the Services", "exit 1")
}

func TestPolicyExplainsTheSourceThatAPodSees(t *testing.T) {
	s := newSite(t)
	a, b := s.newPolicedNode(native).enforce(), s.newPolicedNode(native).enforce()
	s.addPolicy("db", fmt.Sprintf(`{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"from": [{"ipBlock": {"cidr": "203.0.113.0/24"}}, {"ipBlock": {"cidr": "%s/32"}}]}]}`, a.V4))
	web, db := a.launch("web"), b.launch("db")
	s.meet(a, b)
	a.awaitVerdict(web, db, "80", false)
	s.addService("public", object{"externalIPs": []string{"198.51.100.17"}}, db)
	s.requireIn(a.Cleat(fmt.Sprintf("explain %s %s 80 || true", a.V4, db)), "denied: ", "the tunnel from node "+a.name+", with the source "+a.subnet+"0")
	s.requireIn(a.Cleat("explain 203.0.113.5 198.51.100.17 8080 || true"),
		"denied: ", "on node "+a.name+", with the source "+a.subnet+"0", "allowed: ", "on node "+b.name)
}
