package ocicni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
)

func (d *driver) GC(ctx context.Context, validPods []*PodNetwork) error {
	overlapped, release, err := d.podLocks.forGC(ctx)
	if err != nil {
		return err
	}
	defer release()
	pods := slices.DeleteFunc(slices.Clone(validPods), func(pod *PodNetwork) bool { return pod == nil })
	for _, id := range overlapped {
		// These set-ups were running when GC was called, so the caller's list may not have them yet.
		if !slices.ContainsFunc(pods, func(pod *PodNetwork) bool { return pod.ID == id }) {
			pods = append(pods, &PodNetwork{ID: id})
		}
	}
	// A pod with no ID has no attachment, and plugins would refuse the whole list.
	pods = slices.DeleteFunc(pods, func(pod *PodNetwork) bool { return pod.ID == "" })
	entries, err := d.cache.read("")
	if err != nil {
		return err
	}
	networks := d.catalog.all()
	valid, stale, err := classifyEntries(pods, entries, networks)
	if err != nil {
		return err
	}

	var errs []error
	for _, e := range stale {
		switch {
		case !e.intact() && !e.guessNames(networks):
		case d.mayCollect(e):
			errs = append(errs, d.detach(ctx, e.pod(), e))
		default: // The plugins' own GC must keep it too.
			valid[e.Network] = append(valid[e.Network], types.GCAttachment{ContainerID: e.ContainerID, IfName: e.IfName})
		}
	}
	d.cache.removeTempFiles()
	// A pod may have interfaces that are in no cache, from a plugin that runs others.
	var ids []string
	for _, pod := range pods {
		ids = append(ids, pod.ID)
		for _, name := range interfacesOf(pod, entries) {
			for _, network := range networks {
				if a := (types.GCAttachment{ContainerID: pod.ID, IfName: name}); !slices.Contains(valid[network.Name], a) {
					valid[network.Name] = append(valid[network.Name], a)
				}
			}
		}
	}
	for _, network := range networks {
		if err := d.runner.GC(ctx, network.List, valid[network.Name], ids...); err != nil {
			errs = append(errs, fmt.Errorf("network %q: %w", network.Name, err))
		}
	}
	return errors.Join(errs...)
}

// interfacesOf returns the names of the links in a pod's namespace that have no cache entry.
func interfacesOf(pod *PodNetwork, entries []*entry) (names []string) {
	path, cached := pod.NetNS, []string{"lo"}
	for _, e := range entries {
		if e.ContainerID == pod.ID {
			path, cached = cmp.Or(path, e.Netns), append(cached, e.IfName)
		}
	}
	ns, err := kernel.OpenNamespace(path)
	if err != nil {
		return nil
	}
	defer ns.Close()
	_ = ns.Do(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			if !slices.Contains(cached, link.Name) {
				names = append(names, link.Name)
			}
		}
		return err
	})
	return names
}

// classifyEntries returns each network's valid attachments, and the stale entries that belong to none of the pods.
// Every attachment of a listed pod is valid, whichever networks the caller names for that pod.
func classifyEntries(pods []*PodNetwork, entries []*entry, networks []conflist.Network) (valid map[string][]types.GCAttachment, stale []*entry, err error) {
	valid = map[string][]types.GCAttachment{}
	kept := map[*entry]bool{}
	for _, pod := range pods {
		var own []*entry
		for _, e := range entries {
			if e.belongsTo(pod.ID) {
				own, kept[e] = append(own, e), true
			}
		}
		named, err := entriesFor(pod.ID, pod.Networks, own)
		if err != nil {
			return nil, nil, fmt.Errorf("pod %s/%s: %w", pod.Namespace, pod.Name, err)
		}
		if own = append(own, named...); len(withoutLoopback(own)) == 0 {
			// The pod is on the network that was the default at its set-up, which could be any of them.
			for _, network := range networks {
				own = append(own, &entry{Entry: resultcache.Entry{Network: network.Name, IfName: DefaultInterfaceName}})
			}
		}
		for _, e := range own {
			if a := (types.GCAttachment{ContainerID: pod.ID, IfName: e.IfName}); !slices.Contains(valid[e.Network], a) {
				valid[e.Network] = append(valid[e.Network], a)
			}
		}
	}
	return valid, slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool { return kept[e] }), nil
}

// guessNames fills in the names of a damaged entry from its file name, for a sandbox that the caller did not list. It
// reports whether the file name starts with the name of a known network.
func (e *entry) guessNames(networks []conflist.Network) bool {
	for _, network := range networks {
		rest, ok := strings.CutPrefix(e.file, network.Name+"-")
		if at := strings.LastIndex(rest, "-"); ok && at > 0 && len(network.Name) > len(e.Network) {
			e.Network, e.ContainerID, e.IfName = network.Name, rest[:at], rest[at+1:]
		}
	}
	return e.Network != ""
}

// mayCollect reports whether GC may remove a stale entry. Runtimes with other configuration directories share the
// cache, and the caller's list says nothing about their pods.
func (d *driver) mayCollect(e *entry) bool {
	if e.Origin != nil && e.Origin.ConfDir != d.catalog.dir {
		return false
	}
	if list := d.catalog.find(e.Network); list != nil {
		return !list.DisableGC
	}
	list, err := conflist.ParseCached(e.Config, d.catalog.dir, e.Network)
	if err != nil || list.DisableGC {
		return false
	}
	// libcni does not say who wrote an entry, so its namespace must be gone too.
	_, err = os.Stat(e.Netns)
	return e.Origin != nil || e.Netns != "" && errors.Is(err, fs.ErrNotExist)
}

// pod returns what an entry tells of its pod.
func (e *entry) pod() PodNetwork {
	pod := PodNetwork{ID: e.ContainerID, Name: e.ContainerID, NetNS: e.Netns}
	for _, arg := range e.Args {
		switch arg[0] {
		case "K8S_POD_NAMESPACE":
			pod.Namespace = arg[1]
		case "K8S_POD_NAME":
			pod.Name = arg[1]
		}
	}
	return pod
}
