//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	networksKey = "k8s.v1.cni.cncf.io/networks"
	statusKey   = "k8s.v1.cni.cncf.io/network-status"
	defaultKey  = "v1.multus-cni.io/default-network"
)

func wants(networks string) annotations { return annotations{networksKey: networks} }

// pod is the kit's sandbox, with its object in the API.
type pod struct {
	*nettest.Pod
	node      *node
	name, uid string
}

// newSandbox makes no object.
func (n *node) newSandbox(name string) *pod {
	n.site.Helper()
	return &pod{Pod: n.NewIdlePod(unique("sandbox"), n.Network), node: n, name: name}
}

func (n *node) newPod(asked annotations) *pod {
	n.site.Helper()
	return n.createPod(object{"name": unique("pod"), "annotations": asked})
}

func (n *node) createPod(metadata object) *pod {
	n.site.Helper()
	p := n.newSandbox(fmt.Sprint(metadata["name"]))
	must(server.Create("/api/v1/namespaces/"+n.site.namespace+"/pods", object{
		"metadata": metadata, "spec": object{"nodeName": n.name, "containers": []object{{"name": "main", "image": "cleat.invalid/none"}}},
	}))
	p.uid = p.metadata().UID
	return p
}

// again returns another sandbox of the same pod.
func (p *pod) again() *pod {
	next := p.node.newSandbox(p.name)
	next.uid, next.Call.Runtime, next.Result = p.uid, p.Call.Runtime, p.Result
	return next
}

func (p *pod) path() string { return "/api/v1/namespaces/" + p.node.site.namespace + "/pods/" + p.name }

type metadata struct {
	UID         string
	Annotations annotations
}

func (p *pod) metadata() metadata {
	p.node.site.Helper()
	var found struct{ Metadata metadata }
	must(server.Get(p.path(), &found))
	return found.Metadata
}

func (p *pod) annotate(values annotations) {
	p.node.site.Helper()
	must(server.Patch(p.path(), object{"metadata": object{"annotations": values}}))
}

// try runs a verb with the node's network and the pod's name as they are now.
func (p *pod) try(verb string) error {
	p.Network = p.node.Network
	p.SandboxOf(p.node.site.namespace, p.name, "").Call.Args += ";K8S_POD_UID=" + p.uid // The key is there even with no value.
	return p.Run(verb)
}

// add runs ADD, and returns its result.
func (p *pod) add() (nettest.Result, error) {
	err := p.try("ADD")
	return p.Result, err
}

func (p *pod) must(verb string) *pod {
	p.node.site.Helper()
	must(p.try(verb))
	return p
}

// links lists its IPv4 addresses, each as in "eth0 10.1.0.2/24".
func (p *pod) links() []string {
	p.node.site.Helper()
	return strings.FieldsFunc(p.Sh(`ip -4 -oneline addr show scope global | awk '{print $2, $4}' | sort`), func(r rune) bool { return r == '\n' })
}

func (p *pod) requireLinks(want ...string) *pod {
	p.node.site.Helper()
	p.node.site.equal("the addresses of "+p.name, p.links(), want)
	if len(want) == 0 {
		p.node.site.equal("the links of "+p.name, p.Sh("ip -brief link | cut -d ' ' -f 1"), "lo")
	}
	return p
}

// status lists the entries of network-status, each as in "main eth0 [10.1.0.2]". The site's own namespace is left out.
func (p *pod) status() (entries []string) {
	p.node.site.Helper()
	var all []struct {
		Name, Interface string
		IPs             []string
	}
	if text := p.metadata().Annotations[statusKey]; text != "" {
		must(json.Unmarshal([]byte(text), &all))
	}
	for _, entry := range all {
		entries = append(entries, fmt.Sprint(strings.TrimPrefix(entry.Name, p.node.site.namespace+"/"), " ", entry.Interface, " ", entry.IPs))
	}
	return entries
}

func (p *pod) requireStatus(want ...string) *pod {
	p.node.site.Helper()
	p.node.site.equal("the status of "+p.name, p.status(), want)
	return p
}

// awaitEvent waits for one whose type, reason and message have all the words between them.
func (p *pod) awaitEvent(words ...string) {
	p.node.site.Helper()
	nettest.Eventually(p.node.site, fmt.Sprintf("an event of %s with %q", p.name, words), func() bool {
		var found struct {
			Items []struct{ Type, Reason, Message string }
		}
		must(server.Get("/api/v1/namespaces/"+p.node.site.namespace+"/events?fieldSelector=involvedObject.uid="+p.uid, &found))
		for _, event := range found.Items {
			if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(fmt.Sprint(event), word) }) {
				return true
			}
		}
		return false
	})
}
