package ocicni

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

func (d *driver) TearDownPod(pod PodNetwork) error {
	return d.TearDownPodWithContext(context.Background(), pod)
}

func (d *driver) TearDownPodWithContext(ctx context.Context, pod PodNetwork) error {
	release, err := d.podLocks.forPod(ctx, pod)
	if err != nil {
		return err
	}
	defer release()
	// Even if the cache cannot be read, a DEL with the current configuration may free something.
	cached, cacheErr := d.cache.of(pod.ID)
	entries, err := d.toDetach(ctx, pod, cached)
	errs := []error{cacheErr, err}
	for _, e := range entries {
		errs = append(errs, d.detach(ctx, pod, e))
	}
	return errors.Join(errs...)
}

func (d *driver) toDetach(ctx context.Context, pod PodNetwork, cached []*entry) ([]*entry, error) {
	if len(pod.Networks) > 0 {
		return entriesFor(pod.ID, pod.Networks, cached)
	}
	if entries := withoutLoopback(cached); len(entries) > 0 {
		return entries, nil
	}
	list, err := d.catalog.requireDefault(ctx)
	if isMissing(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return entriesFor(pod.ID, []NetAttachment{{Name: list.Name}}, nil)
}

func isMissing(err error) bool {
	_, missing := errors.AsType[missingError](err)
	return missing
}

// detach runs DEL, and forgets the attachment once every plugin has succeeded.
func (d *driver) detach(ctx context.Context, pod PodNetwork, e *entry) error {
	list, err := d.listOf(ctx, e)
	if err == nil {
		err = d.del(ctx, pod, e, list)
		if err != nil && e.unfinished() && ctx.Err() == nil && !d.isCurrent(list) {
			// A configuration that broke ADD tends to break DEL too. Correcting or deleting the file must end that,
			// even though the cache still has the old configuration.
			slog.Warn("DEL fails with the configuration that ADD failed with; trying the current one", "network", e.Network,
				"sandbox", pod.ID, "error", err)
			if list, err = d.catalog.require(ctx, e.Network); err == nil {
				err = d.del(ctx, pod, e, list)
			}
		}
	}
	if isMissing(err) {
		// No retry could do better, and an error would keep the pod for ever.
		slog.Warn("no CNI configuration to tear down with", "network", e.Network, "sandbox", pod.ID)
		err = nil
	}
	if err == nil {
		err = d.cache.remove(e)
	}
	return pod.failed("remove", e.attachment(), err)
}

func (d *driver) del(ctx context.Context, pod PodNetwork, e *entry, list *conflist.List) error {
	call := e.call(pod)
	if err := call.Validate(); err != nil {
		return err
	}
	call.Netns = d.netnsFor(e, pod.NetNS)
	return d.runner.Del(ctx, list, call, e.resultAs(versionOf(list)))
}

func (d *driver) isCurrent(list *conflist.List) bool {
	// Both lists were decoded from JSON, so they can be encoded again.
	then, _ := json.Marshal(list)
	now, _ := json.Marshal(d.catalog.find(list.Name))
	return slices.Equal(then, now)
}

// namespaceMatch says whether a namespace is the one that an entry was made in.
type namespaceMatch int

const (
	unknown namespaceMatch = iota
	same
	different
)

// netnsFor returns the CNI_NETNS for a DEL. That is the given path if it may be the attachment's namespace, or else the
// recorded path if it certainly is, or else "". The care is needed because plugins trust the path, and delete whichever
// interface of that name they find there.
func (d *driver) netnsFor(e *entry, given string) string {
	if d.mayBelong(e, given) {
		return given
	}
	// Many plugins leave the interface and its masquerade rules unless they get a namespace.
	if s, err := openSandbox(e.Netns); err == nil {
		defer s.Close()
		if e.madeIn(s) == same {
			return e.Netns
		}
	}
	return ""
}

func (d *driver) mayBelong(e *entry, path string) bool {
	s, err := openSandbox(path)
	if err != nil {
		return false
	}
	defer s.Close()
	if verdict := e.madeIn(s); verdict != unknown {
		return verdict == same
	}
	// A path in /proc proves nothing, because process IDs are reused, and at once after a reboot.
	if s.isHost() || strings.HasPrefix(path, "/proc/") {
		return false
	}
	others, err := d.cache.read("")
	return err == nil && !slices.ContainsFunc(others, func(other *entry) bool {
		return other.file != e.file && other.IfName == e.IfName && other.madeIn(s) == same
	})
}

func (e *entry) madeIn(s *sandbox) namespaceMatch {
	if e.Origin != nil {
		if !e.Origin.Namespace.matches(s.identity) {
			return different
		} else if e.Origin.Namespace.Cookie != 0 {
			return same
		}
	}
	// libcni records no identity, and before Linux 5.14 there is only the inode, which is reused.
	mac := e.mac()
	if mac == "" {
		return unknown
	}
	switch link, _ := s.link(e.IfName); {
	case link == nil:
		return unknown
	case strings.EqualFold(link.Attrs().HardwareAddr.String(), mac):
		return same
	}
	return different
}
