package plugin

import (
	"errors"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// delCached deletes a pod that Multus itself attached, which has no record but only files in Multus's cache. The files
// go only once all else has.
func (m *multus) delCached(g *group, containerID, ifName, netns string) (err error) {
	members := m.cache().Members(containerID, ifName)
	if len(members) == 0 && m.cache().Has(containerID) {
		// Every file is corrupt, but the configuration still names the default network.
		if networks, _ := g.resolver().Standard("kube-system"); len(networks) > 0 {
			members = append(members, ledger.Member{
				Key: ledger.Key{
					Network: networks[0].List.Name, ContainerID: containerID, IfName: ifName,
				}, List: cni.JSON(networks[0].List),
			})
		}
	}
	if isOtherContainer(netns, members) {
		netns = ""
	}
	for _, member := range slices.Backward(members) {
		if member.Args == nil {
			member.Args = append([][2]string{{"IgnoreUnknown", "true"}}, g.argList()...)
		}
		if member.Capabilities == nil && member.IfName == ifName {
			member.Capabilities = g.runtimeConfig()
		}
		err = errors.Join(err, g.replay(member, member.Result, netns, g.runner().Del))
	}
	if err != nil {
		return err
	}
	return errors.Join(ruleset.RemoveFromPod(g.engine.Ledger, containerID), m.cache().Forget(containerID, members))
}

// isOtherContainer reports whether a namespace has interfaces of the members' names, none of which has the MAC address
// in its result.
func isOtherContainer(netns string, members []ledger.Member) (differs bool) {
	ns, err := kernel.OpenNamespace(netns)
	if err != nil {
		return false
	}
	defer ns.Close()
	for _, member := range members {
		mac, err := link.MACOf(ns, member.IfName)
		if err != nil || member.Result == nil {
			continue
		}
		for _, in := range member.Result.Interfaces {
			if in.Name != member.IfName || in.Sandbox == "" || in.MAC == "" {
				continue
			} else if strings.EqualFold(in.MAC, mac) {
				return false
			}
			differs = true
		}
	}
	return differs
}

// gcCached deletes the pods in Multus's cache that the list omits. It needs proof of their death too, since the files
// do not say which of the runtime's networks a pod is on.
func (m *multus) gcCached(g *group, keep *attach.KeepList) (err error) {
	g.engine.Refresh()
	for id, addresses := range m.cache().Unpinned() {
		if !slices.Contains(keep.Containers, id) &&
			!slices.ContainsFunc(keep.Owners, func(owner ipam.Owner) bool { return owner.ContainerID == id }) &&
			g.engine.Gone(addresses) {
			err = errors.Join(err, m.delCached(g, id, multinet.PodInterface, ""))
		}
	}
	return err
}
