package ocicni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
)

// addition is one attachment of a set-up, and how far it got.
type addition struct {
	NetAttachment
	list     *conflist.List
	position int
	// entry is nil until it is in the cache.
	entry    *entry
	progress conflist.Progress
}

func (d *driver) SetUpPod(pod PodNetwork) ([]NetResult, error) {
	return d.SetUpPodWithContext(context.Background(), pod)
}

func (d *driver) SetUpPodWithContext(ctx context.Context, pod PodNetwork) ([]NetResult, error) {
	additions, err := d.plan(ctx, pod)
	if err != nil {
		return nil, err
	}
	release, err := d.podLocks.forPod(ctx, pod)
	if err != nil {
		return nil, err
	}
	defer release()
	s, err := openSandbox(pod.NetNS)
	if err != nil {
		return nil, err
	}
	defer s.Close()
	if err := s.raiseLoopback(); err != nil {
		return nil, err
	}
	var results []NetResult
	for _, a := range additions {
		if err := d.add(ctx, pod, s, a); err != nil {
			return nil, errors.Join(pod.failed("add", a.NetAttachment, err), d.rollBack(ctx, pod, additions))
		}
		results = append(results, NetResult{a.progress.Result, a.NetAttachment})
	}
	return results, nil
}

// plan looks up and validates every network before any of them is attached.
func (d *driver) plan(ctx context.Context, pod PodNetwork) (additions []*addition, err error) {
	wanted := pod.Networks
	if len(wanted) == 0 {
		list, err := d.catalog.requireDefault(ctx)
		if err != nil {
			return nil, err
		}
		wanted = []NetAttachment{{Name: list.Name}}
	}
	if wanted, err = nameInterfaces(wanted); err != nil {
		return nil, err
	}
	for i, a := range wanted {
		list, err := d.catalog.require(ctx, a.Name)
		if err != nil {
			return nil, err
		}
		if err := pod.validate(a); err != nil {
			return nil, pod.failed("add", a, err)
		}
		additions = append(additions, &addition{NetAttachment: a, list: list, position: i})
	}
	return additions, nil
}

func (d *driver) add(ctx context.Context, pod PodNetwork, s *sandbox, a *addition) error {
	if err := d.clearEarlier(ctx, pod, a.NetAttachment); err != nil {
		return err
	}
	existing, err := s.link(a.Ifname)
	if err != nil {
		return err
	}
	config, err := json.Marshal(a.list)
	if err != nil {
		return err
	}
	call := pod.call(a.NetAttachment)
	e := &entry{
		Entry: resultcache.Entry{
			Kind: resultcache.Kind, ContainerID: pod.ID, Network: a.Name, IfName: a.Ifname,
			Config: config, Netns: pod.NetNS, Args: call.Args, Capabilities: call.Capabilities,
		},
		file:   fileName(pod.ID, a.NetAttachment),
		Origin: &origin{d.catalog.dir, s.identity, a.position},
	}
	// The entry is written before ADD runs, so that the cache says what to remove if the runtime is killed.
	if err := d.cache.create(e); err != nil {
		return err
	}
	a.entry = e
	if a.progress, err = d.runner.Apply(ctx, a.list, call); err != nil {
		if existing != nil && a.progress.Result == nil {
			// The first plugin refused because the interface already existed. The rollback must not run DEL, which
			// would delete that interface.
			a.progress.Started = 0
		}
		return err
	}
	if e.Result, err = json.Marshal(a.progress.Result); err != nil {
		return err
	}
	return d.cache.write(e)
}

// clearEarlier removes what is left of an earlier attachment with this interface
// name, cut short by a crash or a reboot. It refuses to replace one that works.
func (d *driver) clearEarlier(ctx context.Context, pod PodNetwork, a NetAttachment) error {
	entries, err := d.cache.of(pod.ID)
	for _, e := range entries {
		if e.IfName != a.Ifname {
			continue
		}
		if !e.unfinished() && d.isAttached(e, pod.NetNS) {
			if e.Network != a.Name {
				continue // Whether two networks can share an interface is for their plugins to say.
			}
			return fmt.Errorf("sandbox %s is already attached; tear it down first", pod.ID)
		}
		if err := d.detach(ctx, pod, e); err != nil {
			slog.Warn("cannot remove an earlier CNI attachment", "error", err)
		}
	}
	return err
}

func (d *driver) isAttached(e *entry, netns string) bool {
	for _, path := range []string{netns, e.Netns} {
		if s, err := openSandbox(path); err == nil {
			link, err := s.link(e.IfName)
			// In doubt, the attachment counts as present.
			attached := (link != nil || err != nil) && e.madeIn(s) != different
			s.Close()
			if attached {
				return true
			}
		}
	}
	return false
}

// rollBack undoes the additions in reverse order. An entry that cannot be undone stays in the cache, for teardown or GC
// to try again.
func (d *driver) rollBack(ctx context.Context, pod PodNetwork, additions []*addition) error {
	var errs []error
	for _, a := range slices.Backward(additions) {
		if a.entry == nil {
			continue
		}
		err := d.runner.Rollback(ctx, a.list, pod.call(a.NetAttachment), a.progress)
		if err == nil {
			err = d.cache.remove(a.entry)
		}
		errs = append(errs, pod.failed("remove", a.NetAttachment, err))
	}
	return errors.Join(errs...)
}
