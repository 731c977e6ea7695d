//go:build e2e

package calico

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestDefinitions(t *testing.T) {
	c := newCluster(t)
	for _, bad := range []struct{ kind, spec, want string }{
		{"IPPool", `{}`, "cidr"},
		{"IPPool", `{"cidr": "10.0.0.0/33"}`, "cidr"},
		{"IPPool", `{"cidr": "10.0.0.0/16", "ipipMode": "Always", "vxlanMode": "CrossSubnet"}`, "not both"},
		{"IPPool", `{"cidr": "fd00::/64", "ipipMode": "Always"}`, "only IPv4"},
		{"IPPool", `{"cidr": "10.0.0.0/16", "blockSize": 122}`, "from 20 to 32"},
		{"IPPool", `{"cidr": "10.0.0.0/28"}`, "smaller than one block"},
		{"IPPool", `{"cidr": "10.0.0.0/16", "encapsulation": "VXLAN"}`, "encapsulation"},
		{"NetworkPolicy", `{"ingress": [{"action": "Permit"}]}`, "action"},
		{"NetworkPolicy", `{"selecter": "app == 'web'"}`, "selecter"},
		{"NetworkPolicy", `{"egress": [{"action": "Deny", "destination": {"ports": [65536]}}]}`, "ports"},
		{"GlobalNetworkPolicy", `{"preDNAT": true}`, "applyOnForward"},
		{"GlobalNetworkSet", `{"nets": ["example.com"]}`, "nets"},
		{"HostEndpoint", `{"node": "n"}`, "interfaceName"},
		{"BGPPeer", `{"peerIP": "192.0.2.1", "peerSelector": "all()"}`, "exclude each other"},
		{"BGPFilter", `{"exportV4": [{"action": "Reject", "cidr": "10.0.0.0/8"}]}`, "matchOperator"},
	} {
		// kubectl asks for this validation.
		err := server.Create(c.collection(bad.kind)+"?fieldValidation=Strict", object{
			"apiVersion": "crd.projectcalico.org/v1", "kind": bad.kind, "metadata": object{"name": "bad"}, "spec": json.RawMessage(bad.spec),
		})
		if _, answer, _ := strings.Cut(fmt.Sprint(err), "{"); !strings.Contains(answer, bad.want) {
			t.Errorf("%s %s: got %v, want a refusal that names %q", bad.kind, bad.spec, err, bad.want)
		}
	}
	// What Calico's programs write comes back whole, with the fields of later releases.
	for kind, spec := range map[string]string{
		"IPAMBlock": `{"allocations":[0,null],"attributes":[{"handle_id":"h","later":1,"releasedAt":"2026-01-01T00:00:00Z"}],"cidr":"10.0.0.0/31",` +
			`"later":{"a":1},"sequenceNumber":1798722354049000001,"strictAffinity":false,"unallocated":null}`,
		"FelixConfiguration": `{"bpfLogLevel":"","reportingInterval":"0s"}`,
		"GlobalNetworkPolicy": `{"ingress":[{"action":"Allow","destination":{"ports":[80,"90:99","http"]},"protocol":"TCP",` +
			`"source":{"nets":["10.0.0.1"]}},{"action":"Log","protocol":47}],"order":1.5,"tier":"default"}`,
	} {
		var stored struct{ Spec json.RawMessage }
		must(server.Get(c.create(kind, "whole", spec), &stored))
		expect.Equal(t, kind, string(stored.Spec), spec)
	}
}

func TestAgentsRights(t *testing.T) {
	c := newCluster(t)
	n := c.newNode(nil)
	c.create("HostEndpoint", "theirs", `{"node": "other", "interfaceName": "*"}`)
	c.create("IPAMBlock", "theirs", `{"cidr": "10.0.0.0/26", "affinity": "host:other"}`)
	c.create("BlockAffinity", "theirs", `{"cidr": "10.0.0.0/26", "node": "other"}`)
	token := n.Sh(`sed -n 's/.*token: "\([^"]*\)".*/\1/p' %s`, kubeconfig)
	for _, try := range []struct {
		method, kind, name, spec string
		allowed                  bool
	}{
		{"POST", "IPPool", "default-ipv4-ippool", `{"cidr": "10.0.0.0/16"}`, true},
		{"POST", "IPPool", "another", `{"cidr": "10.1.0.0/16"}`, false},
		{"DELETE", "IPPool", "default-ipv4-ippool", "", false},
		{"POST", "GlobalNetworkPolicy", "open", `{}`, false},
		{"POST", "BGPPeer", "elsewhere", `{}`, false},
		{"POST", "IPAMBlock", "own", `{"cidr": "10.0.1.0/26", "affinity": "host:NODE"}`, true},
		{"POST", "IPAMBlock", "planted", `{"cidr": "10.0.2.0/26", "affinity": "host:other"}`, false},
		{"PUT", "IPAMBlock", "theirs", `{"cidr": "10.0.0.0/26", "affinity": "host:third"}`, false},
		{"PUT", "IPAMBlock", "theirs", `{"cidr": "10.0.0.0/26", "affinity": "host:other", "unallocated": [1]}`, true},
		{"POST", "BlockAffinity", "own", `{"cidr": "10.0.1.0/26", "node": "NODE"}`, true},
		{"POST", "BlockAffinity", "planted", `{"cidr": "10.0.1.0/26", "node": "other"}`, false},
		{"PUT", "BlockAffinity", "theirs", `{"cidr": "10.0.0.0/26", "node": "other", "state": "pendingDeletion"}`, true},
		{"POST", "HostEndpoint", "own", `{"node": "NODE", "interfaceName": "*"}`, true},
		{"DELETE", "HostEndpoint", "own", "", true},
		{"PUT", "HostEndpoint", "theirs", `{"node": "NODE", "interfaceName": "*"}`, false},
		{"DELETE", "HostEndpoint", "theirs", "", false},
	} {
		path, stored := c.collection(try.kind), struct{ Metadata object }{object{"name": try.name}}
		if try.method != "POST" {
			path += "/" + try.name
			must(server.Get(path, &stored))
		}
		var body any
		if try.spec != "" {
			body = object{"apiVersion": "crd.projectcalico.org/v1", "kind": try.kind, "metadata": stored.Metadata,
				"spec": json.RawMessage(strings.ReplaceAll(try.spec, "NODE", n.name))}
		}
		if err := server.As(token).Send(try.method, path, body, nil); (err == nil) != try.allowed || err != nil && !strings.Contains(err.Error(), "403") {
			t.Errorf("%+v: got %v", try, err)
		}
	}
}
