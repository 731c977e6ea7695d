package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// group gives a pod all its networks. Both multus and the native type use it.
type group struct {
	*call
	engine  *attach.Engine
	config  multinet.Config
	cluster agentapi.Cluster
	binDirs []string
	log     logger

	// found is the pod's object. It is set only if connected, which says that there is a cluster to ask.
	found     agentapi.Pod
	connected bool
}

func (g *group) subject() string {
	return (&ledger.Record{Key: g.key, Pod: g.pod()}).String()
}

func (g *group) logFailure(err error) {
	if err != nil {
		g.log.print(logErrors, "%s %s: %v", g.verb, g.subject(), err)
	}
}

// findPod fetches the pod's object. It does nothing for a container that is not a pod.
func (g *group) findPod() (err error) {
	g.found, g.connected, err = g.lookUpPod(g.cluster)
	return err
}

func (g *group) resolver() multinet.Resolver {
	resolver := multinet.Resolver{Config: g.config}
	if g.connected {
		resolver.Definition = func(name agentapi.Name) (agentapi.Definition, error) {
			return agentapi.Query[agentapi.Definition](g.cluster, agentapi.GetDefinition, name, agentapi.Timeout)
		}
	}
	return resolver
}

func (g *group) sandbox(members []ledger.Member, selections []multinet.Selection) *multinet.Sandbox {
	sandbox := &multinet.Sandbox{
		ContainerID: g.key.ContainerID, IfName: g.key.IfName, Args: g.argList(), RuntimeConfig: g.runtimeConfig(), Members: members,
	}
	sandbox.Devices = sync.OnceValues(func() (map[string][]string, error) {
		return agentapi.Query[map[string][]string](g.cluster, agentapi.GetDevices, g.pod(), agentapi.Timeout)
	})
	for _, selection := range selections {
		sandbox.Reserved = append(sandbox.Reserved, selection.Interface)
	}
	return sandbox
}

// plan finds every network of the pod before any is made. own, if not nil, is the default network.
func (g *group) plan(own *conflist.List) (_ []ledger.Member, err error) {
	resolver := g.resolver()
	var networks []multinet.Network
	if own != nil {
		networks = append(networks, multinet.Network{Name: own.Name, List: own})
	} else if networks, err = resolver.Standard(g.pod().Namespace); err != nil {
		return nil, err
	}
	selections, err := resolver.Selections(g.found)
	instead, insteadErr := resolver.DefaultSelection(g.found)
	if err = cmp.Or(err, insteadErr); err == nil && instead != nil {
		networks[0], err = resolver.NetworkFor(*instead)
	}
	sandbox := g.sandbox(nil, selections)
	for _, network := range networks {
		if err == nil {
			err = g.addMember(sandbox, network)
		}
	}
	if err == nil {
		err = g.addSelections(sandbox, selections)
	}
	if err != nil {
		return nil, err
	}
	auxiliary, err := resolver.Auxiliary(networks[0].List.Version)
	if auxiliary != nil {
		first := sandbox.Members[0]
		first.Network = auxiliary.Name
		sandbox.Members, err = append(sandbox.Members, ledger.Member{
			Key: first.Key, List: cni.JSON(auxiliary), Args: first.Args, Capabilities: first.Capabilities,
		}), g.runner().Find(auxiliary)
	}
	return sandbox.Members, err
}

func (g *group) addSelections(sandbox *multinet.Sandbox, selections []multinet.Selection) error {
	for _, selection := range selections {
		network, err := g.resolver().NetworkFor(selection)
		if err == nil {
			err = g.addMember(sandbox, network)
		}
		if err != nil {
			return err
		}
	}
	_, err := multinet.DefaultRoutes(sandbox.Members)
	return err
}

func (g *group) addMember(sandbox *multinet.Sandbox, network multinet.Network) error {
	if err := g.runner().Find(network.List); err != nil {
		return cni.TryAgainLater.Errorf("network %s: %w", network.Name, err)
	}
	return sandbox.Add(network)
}

// add attaches all the pod's networks, or none.
func (g *group) add(own *conflist.List) (out []byte, err error) {
	defer func() { g.postFailure(err) }()
	members, err := g.plan(own)
	if err != nil {
		return nil, err
	}
	// The native type shares its record with its own member, whose step has the type's name.
	parent, err := attach.New(g.engine.Ledger, "networks")
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	recorded := ledger.Group{
		Call: *g.asThirdParty().Delegate, Annotation: g.found.Annotations[multinet.NetworksAnnotation], Members: members,
	}
	if err := parent.Add(g.target(), attach.Link, func(a *attach.Attachment) error { return a.RecordGroup(recorded) }); err != nil {
		return nil, err
	}
	admit := sync.OnceValue(func() error { return g.engine.AdmitMembers(g.key) })
	for i := 0; i < len(members) && err == nil; i++ {
		if recorded.Secondary(i) {
			err = admit()
		}
		if err == nil {
			err = g.attach(members, i)
		}
	}
	var results []cni.Result
	if err == nil {
		results, err = g.finish(members)
	}
	if err == nil {
		out, err = results[0].Encode(g.version)
	}
	if err != nil {
		if undoErr := g.engine.Del(g.key, attach.Link, attach.Hints{}); undoErr != nil {
			err = fmt.Errorf("%w; undoing the ADD failed too, and DEL will try again: %w", err, undoErr)
		}
		return nil, err
	}
	g.postAdded(members)
	g.warnOfUnservedPorts(members)
	return out, nil
}

// warnOfUnservedPorts does not fail the pod, since the runtime may publish the ports itself, and the host may have a route.
func (g *group) warnOfUnservedPorts(members []ledger.Member) {
	var mappings []json.RawMessage
	if json.Unmarshal(members[0].Capabilities["portMappings"], &mappings) != nil || len(mappings) == 0 || multinet.HasPortNetwork(members) {
		return
	}
	message := fmt.Sprintf("host ports may lead nowhere: the interface of network %s has no end on the host, and no other network "+
		"takes them; add a bridge, ptp or cleat network with the capability portMappings", cmp.Or(members[0].Name, members[0].Network))
	g.engine.Report(ledger.Warned, &ledger.Record{Key: g.key, Pod: g.pod()}, message)
	g.post(agentapi.Event{Warning: true, Reason: "NoHostPorts", Message: message})
}

// route sets the default routes that the members ask for. Where a default route is lost and no member has another, the
// pod's original one comes back.
func (g *group) route(members []ledger.Member, lost []multinet.DefaultRoute) ([]multinet.DefaultRoute, error) {
	exits, err := multinet.DefaultRoutes(members)
	if err != nil {
		return nil, err
	}
	for _, exit := range multinet.Restored(members, slices.Clone(exits), lost) {
		ns, err := kernel.OpenNamespace(g.netns)
		if err != nil {
			return exits, err
		}
		err = link.SetDefaultRoute(ns, members[exit.Member].IfName, exit.Gateway)
		if ns.Close(); err != nil {
			return exits, fmt.Errorf("network %s: %w", members[exit.Member].Name, err)
		}
	}
	g.engine.PlacePorts(members)
	return exits, nil
}

// finish sets the default routes, records the members' results and publishes them in the pod's status annotation.
func (g *group) finish(members []ledger.Member) ([]cni.Result, error) {
	exits, err := g.route(members, nil)
	if err != nil {
		return nil, err
	}
	for _, member := range multinet.IgnoredRequests(members, exits) {
		g.post(agentapi.Event{Warning: true, Reason: "NoDefaultRoute", Message: fmt.Sprintf(
			"default-route has no effect on %s: %s has no gateway, or another network has the route; name a gateway, or 0.0.0.0 for the link itself",
			member.IfName, member.Name)})
	}
	results := multinet.Results(members, exits)
	published := make(chan error, 1)
	go func() {
		var err error
		if g.connected {
			status := agentapi.Annotation{
				Pod: g.found.Pod, Values: map[string]string{multinet.StatusAnnotation: multinet.Status(members, results)},
			}
			err = g.cluster.Tell(agentapi.Annotate, status, agentapi.Timeout)
		}
		published <- err
	}()
	err = g.engine.UpdateGroup(g.key, func(group *ledger.Group) { group.Members = members })
	if err == nil {
		err = g.engine.AdmitMembers(g.key)
	}
	return results, cmp.Or(<-published, err)
}

func (g *group) postAdded(members []ledger.Member) {
	for _, member := range members {
		if member.Name != "" && multinet.Attached(member) {
			var addresses []netip.Prefix
			for _, ip := range member.Result.IPs {
				addresses = append(addresses, ip.Address)
			}
			message := fmt.Sprintf("Add %s %v from %s", member.IfName, addresses, member.Name)
			g.log.print(logVerbose, "%s %s: %s", g.verb, g.subject(), message)
			g.log.print(logDebug, "%s %s: %s answered %s", g.verb, g.subject(), member.Name, cni.JSON(member.Result))
			g.post(agentapi.Event{Reason: "AddedInterface", Message: message})
		}
	}
}

// postFailure shows a failure among the pod's events. err may be nil.
func (g *group) postFailure(err error) {
	if errors.Is(err, multinet.ErrNoNetwork) {
		g.post(agentapi.Event{Warning: true, Reason: "NoNetworkFound", Message: err.Error()})
	} else if err != nil {
		g.post(agentapi.Event{Warning: true, Reason: "FailedNetworks", Message: err.Error()})
	}
}

func (g *group) post(event agentapi.Event) {
	if event.Pod = g.found.Pod; g.connected {
		_ = g.cluster.Tell(agentapi.PostEvent, event, 2*time.Second) // No pod fails for a lost event.
	}
}
