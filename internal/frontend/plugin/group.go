package plugin

import (
	"cmp"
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

// group gives a pod all its networks, for multus and for the native type.
type group struct {
	*call
	engine  *attach.Engine
	config  multinet.Config
	cluster agentapi.Cluster
	binDirs []string
	log     logger

	// found is the pod's object, if connected says that there is a cluster to ask.
	found     agentapi.Pod
	connected bool
}

func (f *group) subject() string {
	return (&ledger.Record{Key: f.key, Pod: f.pod()}).String()
}

// findPod does nothing for a container that is no pod.
func (f *group) findPod() (err error) {
	f.found, f.connected, err = f.lookUpPod(f.cluster)
	return err
}

func (f *group) resolver() multinet.Resolver {
	resolver := multinet.Resolver{Config: f.config}
	if f.connected {
		resolver.Definition = func(name agentapi.Name) (agentapi.Definition, error) {
			return agentapi.Query[agentapi.Definition](f.cluster, agentapi.GetDefinition, name, agentapi.Timeout)
		}
	}
	return resolver
}

func (f *group) sandbox(members []ledger.Member, selections []multinet.Selection) *multinet.Sandbox {
	sandbox := &multinet.Sandbox{ContainerID: f.key.ContainerID, IfName: f.key.IfName, Args: f.argList(), RuntimeConfig: f.runtimeConfig(), Members: members}
	sandbox.Devices = sync.OnceValues(func() (map[string][]string, error) {
		return agentapi.Query[map[string][]string](f.cluster, agentapi.GetDevices, f.pod(), agentapi.Timeout)
	})
	for _, selection := range selections {
		sandbox.Reserved = append(sandbox.Reserved, selection.Interface)
	}
	return sandbox
}

// plan finds every network before any is made. own, if not nil, is the default one.
func (f *group) plan(own *conflist.List) (_ []ledger.Member, err error) {
	resolver := f.resolver()
	var networks []multinet.Network
	if own != nil {
		networks = append(networks, multinet.Network{Name: own.Name, List: own})
	} else if networks, err = resolver.Standard(f.pod().Namespace); err != nil {
		return nil, err
	}
	selections, err := resolver.Selections(f.found)
	instead, insteadErr := resolver.DefaultSelection(f.found)
	if err = cmp.Or(err, insteadErr); err == nil && instead != nil {
		networks[0], err = resolver.Grant(*instead)
	}
	sandbox := f.sandbox(nil, selections)
	for _, network := range networks {
		if err == nil {
			err = f.addMember(sandbox, network)
		}
	}
	if err == nil {
		err = f.addSelections(sandbox, selections)
	}
	if err != nil {
		return nil, err
	}
	auxiliary, err := resolver.Auxiliary(networks[0].List.Version)
	if auxiliary != nil {
		first := sandbox.Members[0]
		first.Network = auxiliary.Name
		sandbox.Members, err = append(sandbox.Members, ledger.Member{Key: first.Key, List: cni.JSON(auxiliary), Args: first.Args, Capabilities: first.Capabilities}), f.runner().Find(auxiliary)
	}
	return sandbox.Members, err
}

func (f *group) addSelections(sandbox *multinet.Sandbox, selections []multinet.Selection) error {
	for _, selection := range selections {
		network, err := f.resolver().Grant(selection)
		if err == nil {
			err = f.addMember(sandbox, network)
		}
		if err != nil {
			return err
		}
	}
	_, err := multinet.Exits(sandbox.Members)
	return err
}

func (f *group) addMember(sandbox *multinet.Sandbox, network multinet.Network) error {
	if err := f.runner().Find(network.List); err != nil {
		return cni.TryAgainLater.Errorf("network %s: %w", network.Name, err)
	}
	return sandbox.Add(network)
}

// add attaches them all, or none.
func (f *group) add(own *conflist.List) (out []byte, err error) {
	defer func() { f.postFailure(err) }()
	members, err := f.plan(own)
	if err != nil {
		return nil, err
	}
	// The native type shares its record with its own member, whose step has the type's name.
	parent, err := attach.New(f.engine.Ledger, "networks")
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	recorded := ledger.Group{Call: *f.asThirdParty().Delegate, Annotation: f.found.Annotations[multinet.NetworksAnnotation], Members: members}
	if err := parent.Add(f.target(), attach.Link, func(a *attach.Attachment) error { return a.RecordGroup(recorded) }); err != nil {
		return nil, err
	}
	for i := 0; i < len(members) && err == nil; i++ {
		err = f.attach(members, i)
	}
	var results []cni.Result
	if err == nil {
		results, err = f.finish(members)
	}
	if err == nil {
		out, err = results[0].Encode(f.version)
	}
	if err != nil {
		if undoErr := f.engine.Del(f.key, attach.Link, attach.Hints{}); undoErr != nil {
			err = fmt.Errorf("%w; undoing the ADD failed too, and DEL will try again: %w", err, undoErr)
		}
		return nil, err
	}
	f.postAdded(members)
	return out, nil
}

// route sets the default routes that the members ask for. Where an exit is lost and none takes its place, the pod's first comes back.
func (f *group) route(members []ledger.Member, lost []multinet.Exit) ([]multinet.Exit, error) {
	exits, err := multinet.Exits(members)
	if err != nil {
		return nil, err
	}
	for _, exit := range multinet.Restored(members, slices.Clone(exits), lost) {
		ns, err := kernel.OpenNamespace(f.netns)
		if err != nil {
			return exits, err
		}
		err = link.SetDefaultRoute(ns, members[exit.Member].IfName, exit.Gateway)
		if ns.Close(); err != nil {
			return exits, fmt.Errorf("network %s: %w", members[exit.Member].Name, err)
		}
	}
	f.engine.PlacePorts(members)
	return exits, nil
}

// finish sets the default routes, records the results and publishes them.
func (f *group) finish(members []ledger.Member) ([]cni.Result, error) {
	exits, err := f.route(members, nil)
	if err != nil {
		return nil, err
	}
	for _, member := range multinet.PassedOver(members, exits) {
		f.post(agentapi.Event{Warning: true, Reason: "NoDefaultRoute", Message: fmt.Sprintf(
			"default-route has no effect on %s: %s has no gateway, or another network has the route; name a gateway, or 0.0.0.0 for the link itself", member.IfName, member.Name)})
	}
	results := multinet.Results(members, exits)
	published := make(chan error, 1)
	go func() {
		var err error
		if f.connected {
			status := agentapi.Annotation{Pod: f.found.Pod, Values: map[string]string{multinet.StatusAnnotation: multinet.Status(members, results)}}
			err = f.cluster.Tell(agentapi.Annotate, status, agentapi.Timeout)
		}
		published <- err
	}()
	err = f.engine.UpdateGroup(f.key, func(group *ledger.Group) { group.Members = members })
	return results, cmp.Or(<-published, err)
}

func (f *group) postAdded(members []ledger.Member) {
	for _, member := range members {
		if member.Name != "" && multinet.Attached(member) {
			var addresses []netip.Prefix
			for _, ip := range member.Result.IPs {
				addresses = append(addresses, ip.Address)
			}
			message := fmt.Sprintf("Add %s %v from %s", member.IfName, addresses, member.Name)
			f.log.print(logVerbose, "%s %s: %s", f.verb, f.subject(), message)
			f.log.print(logDebug, "%s %s: %s answered %s", f.verb, f.subject(), member.Name, cni.JSON(member.Result))
			f.post(agentapi.Event{Reason: "AddedInterface", Message: message})
		}
	}
}

// postFailure shows a failure among the pod's events.
func (f *group) postFailure(err error) {
	if errors.Is(err, multinet.ErrNoNetwork) {
		f.post(agentapi.Event{Warning: true, Reason: "NoNetworkFound", Message: err.Error()})
	} else if err != nil {
		f.post(agentapi.Event{Warning: true, Reason: "FailedNetworks", Message: err.Error()})
	}
}

func (f *group) post(event agentapi.Event) {
	if event.Pod = f.found.Pod; f.connected {
		_ = f.cluster.Tell(agentapi.PostEvent, event, 2*time.Second) // Events are a courtesy.
	}
}
