package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const policyChanges, policyLoads = 10, 5

// policyRun is what a node that enforces NetworkPolicy did, and where there are two figures, one that does not.
type policyRun struct {
	changes   []timedChange
	loads     samples
	coldStart time.Duration
	memory    residence

	adds                 [2]samples
	connections, streams [2]rates
}

// The indexes of the two nodes.
const policed, plain = 0, 1

type timedChange struct {
	what  string
	times samples
}

// measurePolicy runs two full nodes of a large cluster, which differ only in --network-policy.
func measurePolicy(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, NetworkPolicy is left out of this run.**", err
	}
	nettest.AgentProgram = opts.cleatd()
	nodes, err := startPolicyNodes(t, installed, apiServer, [2][]string{policed: {"--network-policy"}, plain: {"--network-policy=false"}})
	if err != nil {
		return "", err
	}
	var r policyRun
	n := nodes[policed]
	// This agent has listed a cluster in which its own pods run.
	n.agent.Stop()
	if r.coldStart, err = n.start(); err != nil {
		return "", err
	}
	log.Print("policy: timing")
	if err := r.timeAdds(nodes, opts.rounds); err != nil {
		return "", fmt.Errorf("ADD: %w", err)
	} else if err := r.timeWrites(n); err != nil {
		return "", err
	} else if err := r.timeTraffic(nodes, streamsPerRound*opts.rounds); err != nil {
		return "", fmt.Errorf("traffic: %w", err)
	} else if r.memory, err = residenceOf(n.agent.PID()); err != nil {
		return "", err
	}
	return r.report(), nil
}

// startPolicyNodes gives each node its own flags.
func startPolicyNodes(t *nettest.Program, installed, apiServer string, flags [2][]string) (nodes [2]*policyNode, _ error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	cluster, err := startKubernetes(t, lan, apiServer)
	if err != nil {
		return nodes, err
	}
	etcd, err := dialEtcd(t, lan)
	if err != nil {
		return nodes, err
	}
	log.Print("policy: making the cluster")
	if err := populate(cluster.server, etcd, len(nodes)); err != nil {
		return nodes, fmt.Errorf("make the cluster: %w", err)
	}
	if err := installClusterPolicies(t, cluster.server); err != nil {
		return nodes, err
	} else if err := nettest.InParallel(clusterPolicies, func(i int) error {
		return cluster.server.Create(clusterPoliciesPath, clusterPolicy(i))
	}); err != nil {
		return nodes, fmt.Errorf("make the ClusterNetworkPolicies: %w", err)
	}
	log.Print("policy: starting the nodes and their pods")
	for i, name := range []string{"first", "second"} {
		if nodes[i], err = cluster.joinPolicyNode(lan, installed, name, i, flags[i]); err != nil {
			return nodes, err
		} else if err := errors.Join(nodes[i].fill(), nodes[i].require(true)); err != nil {
			return nodes, err
		}
	}
	return nodes, nil
}

func (r *policyRun) timeAdds(nodes [2]*policyNode, rounds int) error {
	for round := range rounds {
		for turn := range nodes {
			i := (round + turn) % len(nodes)
			took, err := nodes[i].timeAdd(round)
			if err != nil {
				return err
			}
			r.adds[i] = append(r.adds[i], took)
		}
	}
	return nil
}

// committed reports whether an event is the one that ends an nftables transaction.
func committed(n kernelEvent) bool {
	return n.Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWGEN
}

// timeWrites forbids and allows the client's connections in turn, and then has the tables made anew. Packets prove each.
func (r *policyRun) timeWrites(n *policyNode) error {
	events, err := listen(n.Namespace, unix.NETLINK_NETFILTER, 1<<(unix.NFNLGRP_NFTABLES-1))
	if err != nil {
		return err
	}
	defer events.close()
	client, server := residentOf(0), residentOf(1)
	labelled := func(key, value string) object { return object{"metadata": object{"labels": object{key: value}}} }
	denying := func(network netip.Prefix) object {
		return object{"spec": object{"egress": []object{{"action": "Deny", "to": []object{{"networks": []netip.Prefix{network}}}}}}}
	}
	for _, change := range []struct {
		what, path    string
		forbid, allow object
	}{
		{"A pod's label", client.podsPath() + "/" + client.podName(n.replica), labelled("app", appName(5)), labelled("app", appName(client.app))},
		{"A namespace's label", "/api/v1/namespaces/" + client.namespaceName(), labelled("team", "team-5"), labelled("team", client.team())},
		{"A policy", server.policiesPath() + "/" + appName(server.app), server.policy(lastPickedPort - 1), server.policy(lastPickedPort)},
		{"A cluster-wide policy", clusterPoliciesPath + "/cluster-2", denying(netip.PrefixFrom(n.pods.address, 32)), denying(netip.MustParsePrefix("198.51.100.2/32"))},
	} {
		timed := timedChange{what: change.what}
		for i := range 2 * policyChanges {
			events.drain()
			if err := n.server.Patch(change.path, []object{change.forbid, change.allow}[i%2]); err != nil {
				return err
			}
			acknowledged := time.Now()
			seen, err := events.await(committed)
			if err := errors.Join(err, n.require(i%2 == 1)); err != nil {
				return fmt.Errorf("%s: %w", change.what, err)
			}
			// The watch can be ahead of the acknowledgement.
			timed.times = append(timed.times, max(0, seen[len(seen)-1].at.Sub(acknowledged)))
		}
		r.changes = append(r.changes, timed)
	}
	for range policyLoads {
		events.drain()
		n.Sh("nft delete table inet cleat_policy")
		deleted, deleteErr := events.await(committed)
		loaded, err := events.await(committed)
		if err := errors.Join(deleteErr, err, n.require(true), n.requireIsolated()); err != nil {
			return fmt.Errorf("load the tables anew: %w", err)
		}
		r.loads = append(r.loads, loaded[len(loaded)-1].at.Sub(deleted[len(deleted)-1].at))
	}
	return nil
}

// timeTraffic has the two nodes run back to back, so that they meet the same noise, and in no fixed order.
func (r *policyRun) timeTraffic(nodes [2]*policyNode, rounds int) error {
	order := rand.New(rand.NewPCG(1, 1))
	for _, kind := range []struct {
		measure func(podPair) (float64, error)
		rates   *[2]rates
	}{{podPair.stream, &r.streams}, {podPair.connectionRate, &r.connections}} {
		for range rounds {
			for _, i := range order.Perm(len(nodes)) {
				rate, err := kind.measure(nodes[i].pods)
				if err != nil {
					return fmt.Errorf("%s: %w", nodes[i].name, err)
				}
				kind.rates[i] = append(kind.rates[i], rate)
			}
		}
	}
	return nodes[policed].requireIsolated()
}
