package lifecycle

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// together runs fn for every pod at once.
func together(t *testing.T, pods []*pod, fn func(*pod) error) {
	t.Helper()
	errs := make([]error, len(pods))
	var group sync.WaitGroup
	for i, p := range pods {
		group.Go(func() { errs[i] = fn(p) })
	}
	group.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// meanwhile repeats fn until stop is called, which returns its first error.
func meanwhile(fn func() error) (stop func() error) {
	done, result := make(chan struct{}), make(chan error, 1)
	go func() {
		err := fn()
		for deadline := time.Now().Add(2 * time.Minute); err == nil && time.Now().Before(deadline); err = fn() {
			select {
			case <-done:
				deadline = time.Time{}
			case <-time.After(time.Millisecond):
			}
		}
		result <- err
	}()
	return func() error { close(done); return <-result }
}

// keepFetching sends datagrams, which nothing retransmits, to a pod's own address.
func (n *node) keepFetching(p *pod) (stop func() error) {
	return meanwhile(func() error {
		_, err := n.Fetch("udp", p.result.Addr(0), 80, 10*time.Second)
		return err
	})
}

func (n *node) addTogether(pods []*pod) {
	n.t.Helper()
	together(n.t, pods, func(p *pod) (err error) {
		p.result, err = n.Chain("ADD", n.network, p.call)
		return err
	})
	holders := map[string]string{}
	for _, p := range pods {
		if other, taken := holders[p.result.Addr(0)]; taken {
			n.t.Fatalf("%s and %s both have %s", other, p.ID, p.result.Addr(0))
		}
		holders[p.result.Addr(0)] = p.ID
	}
	n.serves(pods...)
}

func TestHundredAtOnceOnAFreshNode(t *testing.T) {
	for name, network := range map[string]string{"nft": chain, "iptables": native} {
		t.Run(name, func(t *testing.T) {
			network = strings.Replace(network, "/29", "/24", 1)
			n := &node{Host: nettest.NewHost(t, nettest.Plugins), t: t, network: network, legacy: name == "iptables"}
			n.prepare()
			var pods []*pod
			for i := range 100 {
				p := n.newPod(fmt.Sprint("a", i), 8000+i)
				p.call = p.call.Publish(p.port)
				pods = append(pods, p)
			}
			n.Must(func() error {
				lock, err := filelock.Whole("/run/xtables.lock", 0o600)
				if err == nil {
					time.AfterFunc(5*time.Second, lock.Release)
				}
				return err
			})
			n.addTogether(pods)

			rules := n.Rules()
			for _, shared := range map[string][]string{
				"nft":      {`jump ports comment`, `ip saddr vmap @masquerade4`},
				"iptables": {`-A PREROUTING ! -d 127.0.0.0/8`, `-A POSTROUTING ! -d 224.0.0.0/4`},
			}[name] {
				// Ports have a hook for prerouting and one for output.
				if count := strings.Count(rules, shared); count != 1+strings.Count(shared, "jump") {
					t.Errorf("%d rules have %q:\n%s", count, shared, rules)
				}
			}

			together(t, append(pods, pods...), func(p *pod) error { _, err := n.Chain("DEL", network, p.call); return err })
			if left := n.Snapshot(); strings.Contains(strings.ToLower(n.Rules()), "cleat") ||
				strings.Contains(fmt.Sprint(left), "veth") || len(n.Leases("web"))+len(n.States()) > 0 {
				t.Errorf("left over:\n%s", strings.Join(left, "\n"))
			}
		})
	}
}

func TestReapersBesideAdds(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		stop := meanwhile(func() error { _, err := n.Chain("GC", n.network, nettest.Call{}); return err })
		var pods []*pod
		for round := range 4 {
			for _, p := range pods {
				p.Destroy()
			}
			pods = nil
			for i := range 5 {
				pods = append(pods, n.newPod(fmt.Sprintf("a%d-%d", round, i), 8000+i))
			}
			n.addTogether(pods)
		}
		if err := stop(); err != nil {
			t.Fatal(err)
		}
		n.finish(pods...)
	})
}

func TestFullRangeWhileADeadLeaseChanges(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	pods := n.fill("a", 8000)
	lease := n.Disk + "/cni/networks/web/" + pods[0].result.Addr(0)
	n.Kill(pods[0].Container)
	n.Del(n.network, pods[0].call)
	n.Sh(`printf 'a0\r\neth0' >/var/lib/cni/networks/web/%s`, pods[0].result.Addr(0))
	late := n.newPod("late", 8100)
	var toucher sync.WaitGroup
	toucher.Go(func() {
		for end := time.Now().Add(500 * time.Millisecond); time.Now().Before(end); {
			_ = os.Chtimes(lease, time.Time{}, time.Now()) // It is gone for a moment, once it is freed.
		}
	})
	defer toucher.Wait()
	n.Add(n.network, late.call)
	n.serves(late)
	n.finish(append(pods, late)...)
}

func TestFullRangeWhileAnotherReaperHoldsTheDead(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"whole", "torn", "gone"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, native, false)
			pods := n.fill("a", 8000)
			book, tag := ledger.Ledger{StateDir: n.Disk + "/cni/cleat"}, ledger.Key{Network: "web", ContainerID: "a0", IfName: "eth0"}.Tag()
			if n.Kill(pods[0].Container); state != "whole" {
				// The other reaper has dealt with all but the lease.
				n.Del(n.network, pods[0].call)
				n.Sh(`printf 'a0\r\neth0' >/var/lib/cni/networks/web/%s`, pods[0].result.Addr(0))
			}
			if state == "torn" {
				n.Sh(": >%s", book.RecordPath(tag))
			}
			late := n.newPod("late", 8100)
			lock, err := book.Lock(tag, ledger.Try)
			if err != nil {
				t.Fatal(err)
			}
			time.AfterFunc(500*time.Millisecond, lock.Release)
			n.Add(n.network, late.call)
			n.serves(late)
			n.finish(append(pods, late)...)
		})
	}
}

func TestSameIDAfterASearchThatPassedItOver(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.start("busy", 8080)
	n.start("idle", 8081)
	n.Sh("rm /var/lib/cni/cleat/attachments/*")
	n.reboot()
	book := ledger.Ledger{StateDir: n.Disk + "/cni/cleat"}
	lock, err := book.Lock(ledger.Key{Network: "web", ContainerID: "busy", IfName: "eth0"}.Tag(), ledger.Try)
	if err != nil {
		t.Fatal(err)
	}
	searcher := n.start("searcher", 8082)
	lock.Release()
	n.Del(n.network, n.start("busy", 8080).call)
	n.Del(n.network, searcher.call)
	if left := n.Leases("web"); len(left) > 0 {
		t.Errorf("DEL leaves %v", left)
	}
}
