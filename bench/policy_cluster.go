package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Each namespace has ten Deployments, a policy for each but the last, and one for all its pods.
const (
	policyNamespaces, apps, replicas = 100, 10, 10
	policyPods, policies             = policyNamespaces * apps * replicas, policyNamespaces * apps
	// A team has ten namespaces.
	teamSize = 10
	// Streams and connections go to a port that the kernel picks.
	firstPickedPort, lastPickedPort = 32768, 60999
)

// workload is a Deployment. It calls the next app, in any namespace of its team.
type workload struct{ namespace, app int }

// residentOf returns the workload that has a pod on each real node. With
// one in every namespace, as few pods as possible share their policies.
func residentOf(namespace int) workload { return workload{namespace, namespace % (apps - 1)} }

// next returns another workload of the namespace that has a policy.
func (w workload) next() workload { return workload{w.namespace, (w.app + 1) % (apps - 1)} }

// dnsNamespace is the number that stands for the namespace of the cluster's resolver.
const dnsNamespace = -1

func (w workload) namespaceName() string {
	if w.namespace == dnsNamespace {
		return policy.DNSNamespace
	}
	return fmt.Sprint("project-", w.namespace)
}

func (w workload) team() string     { return fmt.Sprint("team-", w.namespace/teamSize) }
func (w workload) podsPath() string { return "/api/v1/namespaces/" + w.namespaceName() + "/pods" }
func (w workload) policiesPath() string {
	return "/apis/networking.k8s.io/v1/namespaces/" + w.namespaceName() + "/networkpolicies"
}
func (w workload) podName(replica int) string {
	return fmt.Sprintf("%s-7c9d5b6f48-%05d", appName(w.app), replica)
}

func appName(app int) string { return fmt.Sprint("app-", (app+apps)%apps) }

func matching(key, value string) object { return object{"matchLabels": object{key: value}} }

// policy lets the workload call and be called on a range of ports that ends at lastPort, by its last rule in each direction.
func (w workload) policy(lastPort int) object {
	if w.app == apps-1 {
		return object{"metadata": object{"name": "baseline"}, "spec": object{
			"podSelector": object{},
			"ingress":     []object{{"from": []object{{"namespaceSelector": object{}}}, "ports": []object{{"port": 9090}}}},
			"egress": []object{{
				"to":    []object{{"namespaceSelector": matching("kubernetes.io/metadata.name", "project-0"), "podSelector": matching("app", appName(-1))}},
				"ports": []object{{"port": 53, "protocol": "UDP"}, {"port": 53}},
			}},
		}}
	}
	inTeam := func(app int) []object {
		return []object{{"namespaceSelector": matching("team", w.team()), "podSelector": matching("app", appName(app))}}
	}
	picked := []object{{"port": firstPickedPort, "endPort": lastPort}}
	return object{"metadata": object{"name": appName(w.app)}, "spec": object{
		"podSelector": matching("app", appName(w.app)),
		"ingress": []object{
			{"from": []object{{"podSelector": object{}}}, "ports": []object{{"port": "http"}}},
			{"from": inTeam(w.app - 1), "ports": picked},
		},
		"egress": []object{
			{"to": []object{{"ipBlock": object{"cidr": "0.0.0.0/0", "except": []string{"10.0.0.0/8", "192.168.0.0/16"}}}}, "ports": []object{{"port": 443}}},
			{"to": []object{{"podSelector": object{}}}, "ports": []object{{"port": "http"}}},
			{"to": inTeam(w.app + 1), "ports": picked},
		},
	}}
}

// pod returns one as its ReplicaSet makes it.
func (w workload) pod(replica int, node string) object {
	name, env := w.podName(replica), make([]object, 12)
	for i := range env {
		env[i] = object{"name": fmt.Sprint("SERVICE_SETTING_", i), "value": fmt.Sprintf("https://%s.%s.example.net/v1/%d", appName(i), w.namespaceName(), i)}
	}
	check := object{"httpGet": object{"path": "/healthz", "port": "http"}}
	return object{
		"apiVersion": "v1", "kind": "Pod",
		"metadata": object{
			"name": name, "namespace": w.namespaceName(), "generateName": name[:len(name)-5],
			"labels": object{
				"app": appName(w.app), "pod-template-hash": "7c9d5b6f48", "app.kubernetes.io/name": appName(w.app),
				"app.kubernetes.io/instance": w.namespaceName(), "app.kubernetes.io/version": "1.4.2", "app.kubernetes.io/managed-by": "Helm",
			},
			"annotations":     object{"prometheus.io/scrape": "true", "checksum/config": fmt.Sprintf("%x", sha256.Sum256([]byte(name)))},
			"ownerReferences": []object{{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name[:len(name)-6], "uid": w.uid(-1), "controller": true}},
		},
		"spec": object{"nodeName": node, "containers": []object{{
			"name": "main", "image": "images.example.net/" + appName(w.app) + ":v1.4.2", "env": env, "livenessProbe": check, "readinessProbe": check,
			"ports":     []object{{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}},
			"resources": object{"requests": object{"cpu": "100m", "memory": "128Mi"}},
		}}},
	}
}

func (w workload) uid(replica int) string {
	sum := sha256.Sum256(fmt.Append(nil, w.namespace, w.app, replica))
	return fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
}

const longAgo = "2026-01-01T00:00:00Z"

// runningAt returns a pod's status as its kubelet reports it.
func runningAt(address netip.Addr, node string) object {
	var conditions []object
	for _, kind := range []string{"PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"} {
		conditions = append(conditions, object{"type": kind, "status": "True", "lastTransitionTime": longAgo})
	}
	id := fmt.Sprintf("%x", sha256.Sum256(address.AsSlice()))
	return object{
		"phase": "Running", "podIP": address, "podIPs": []object{{"ip": address}}, "hostIP": node, "hostIPs": []object{{"ip": node}},
		"startTime": longAgo, "conditions": conditions, "containerStatuses": []object{{
			"name": "main", "ready": true, "containerID": "containerd://" + id, "image": "images.example.net/app:v1.4.2",
			"imageID": "images.example.net/app@sha256:" + id, "state": object{"running": object{"startedAt": longAgo}},
		}},
	}
}

// populate makes the cluster, but for the first replicas of each resident, which are left to so many real nodes.
func populate(server *nettest.APIServer, etcd *clientv3.Client, realNodes int) error {
	err := nettest.InParallel(policyNamespaces, func(i int) error {
		w := workload{namespace: i}
		return server.Create("/api/v1/namespaces", object{"metadata": object{"name": w.namespaceName(), "labels": object{"team": w.team()}}})
	})
	if err != nil {
		return err
	}
	if err := nettest.InParallel(policies, func(i int) error {
		w := workload{i / apps, i % apps}
		return server.Create(w.policiesPath(), w.policy(lastPickedPort))
	}); err != nil {
		return err
	}
	// Through the API, each would take a second write for its status, and all of them minutes. The server reads JSON from etcd too.
	return nettest.InParallel(policyPods, func(i int) error {
		w, replica, node := workload{i % policyNamespaces, i / policyNamespaces % apps}, i/policies, remote(i/100)
		if w == residentOf(w.namespace) && replica < realNodes {
			return nil
		}
		address := node.subnet().Addr().As4()
		address[3] = byte(2 + i%100)
		pod := w.pod(replica, node.name())
		pod["status"] = runningAt(netip.AddrFrom4(address), node.address().String())
		pod["metadata"].(object)["uid"], pod["metadata"].(object)["creationTimestamp"] = w.uid(replica), longAgo
		text, err := json.Marshal(pod)
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		_, err = etcd.Put(ctx, "/registry/pods/"+w.namespaceName()+"/"+w.podName(replica), string(text))
		return err
	})
}
