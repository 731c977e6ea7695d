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
func together(t nettest.TB, pods []*nettest.Pod, fn func(*nettest.Pod) error) {
	t.Helper()
	errs := make([]error, len(pods))
	var group sync.WaitGroup
	for i, p := range pods {
		group.Go(func() { errs[i] = fn(p) })
	}
	group.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatalf("%v", err)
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
func keepFetching(n *nettest.Node, p *nettest.Pod) (stop func() error) {
	return meanwhile(func() error {
		_, err := n.Fetch("udp", p.Result.Addr(0), 80, 10*time.Second)
		return err
	})
}

func addTogether(n *nettest.Node, pods []*nettest.Pod) {
	n.T.Helper()
	together(n.T, pods, func(p *nettest.Pod) (err error) {
		p.Result, err = n.Chain("ADD", n.Network, p.Call)
		return err
	})
	holders := map[string]string{}
	for _, p := range pods {
		if other, taken := holders[p.Result.Addr(0)]; taken {
			n.T.Fatalf("%s and %s both have %s", other, p.ID, p.Result.Addr(0))
		}
		holders[p.Result.Addr(0)] = p.ID
	}
	n.Serves(pods...)
}

func TestHundredAtOnceOnAFreshNode(t *testing.T) {
	for name, network := range map[string]string{"nft": chain, "iptables": native} {
		t.Run(name, func(t *testing.T) {
			network = strings.Replace(network, "/29", "/24", 1)
			n := freshNode(t, network, name == "iptables")
			var pods []*nettest.Pod
			for i := range 100 {
				p := newPod(n, fmt.Sprint("a", i), 8000+i)
				p.Call = p.Call.Publish(p.Ports[0])
				pods = append(pods, p)
			}
			n.Must(func() error {
				lock, err := filelock.Whole("/run/xtables.lock", 0o600)
				if err == nil {
					time.AfterFunc(5*time.Second, lock.Release)
				}
				return err
			})
			addTogether(n, pods)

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

			together(t, append(pods, pods...), func(p *nettest.Pod) error { _, err := n.Chain("DEL", network, p.Call); return err })
			if left := n.Snapshot(); strings.Contains(strings.ToLower(n.Rules()), "cleat") ||
				strings.Contains(fmt.Sprint(left), "veth") || len(n.Leases("web"))+len(n.States()) > 0 {
				t.Errorf("left over:\n%s", strings.Join(left, "\n"))
			}
		})
	}
}

func TestReapersBesideAdds(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		stop := meanwhile(func() error { _, err := n.Chain("GC", n.Network, nettest.Call{}); return err })
		var pods []*nettest.Pod
		for round := range 4 {
			for _, p := range pods {
				p.Destroy()
			}
			pods = nil
			for i := range 5 {
				pods = append(pods, newPod(n, fmt.Sprintf("a%d-%d", round, i), 8000+i))
			}
			addTogether(n, pods)
		}
		if err := stop(); err != nil {
			t.Fatal(err)
		}
		n.Finish(pods...)
	})
}

func TestFullRangeWhileADeadLeaseChanges(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	pods := fillRange(n, "a", 8000)
	lease := n.Disk + "/cni/networks/web/" + pods[0].Result.Addr(0)
	n.Kill(pods[0].Container)
	n.Del(n.Network, pods[0].Call)
	n.Sh(`printf 'a0\r\neth0' >/var/lib/cni/networks/web/%s`, pods[0].Result.Addr(0))
	late := newPod(n, "late", 8100)
	var toucher sync.WaitGroup
	toucher.Go(func() {
		for end := time.Now().Add(500 * time.Millisecond); time.Now().Before(end); {
			_ = os.Chtimes(lease, time.Time{}, time.Now()) // It is gone for a moment, once it is freed.
		}
	})
	defer toucher.Wait()
	n.Add(n.Network, late.Call)
	n.Serves(late)
	n.Finish(append(pods, late)...)
}

func TestFullRangeWhileAnotherReaperHoldsTheDead(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"whole", "corrupt", "gone"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, native, false)
			pods := fillRange(n, "a", 8000)
			book, tag := ledger.Ledger{StateDir: n.Disk + "/cni/cleat"}, ledger.Key{Network: "web", ContainerID: "a0", IfName: "eth0"}.Tag()
			if n.Kill(pods[0].Container); state != "whole" {
				// The other reaper has dealt with all but the lease.
				n.Del(n.Network, pods[0].Call)
				n.Sh(`printf 'a0\r\neth0' >/var/lib/cni/networks/web/%s`, pods[0].Result.Addr(0))
			}
			if state == "corrupt" {
				n.Sh(": >%s", book.RecordPath(tag))
			}
			late := newPod(n, "late", 8100)
			lock, err := book.Lock(tag, ledger.Try)
			if err != nil {
				t.Fatal(err)
			}
			time.AfterFunc(500*time.Millisecond, lock.Release)
			n.Add(n.Network, late.Call)
			n.Serves(late)
			n.Finish(append(pods, late)...)
		})
	}
}

func TestSameIDAfterASearchThatPassedItOver(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	startPod(n, "busy", 8080)
	startPod(n, "idle", 8081)
	n.Sh("rm /var/lib/cni/cleat/attachments/*")
	n.Restart()
	book := ledger.Ledger{StateDir: n.Disk + "/cni/cleat"}
	lock, err := book.Lock(ledger.Key{Network: "web", ContainerID: "busy", IfName: "eth0"}.Tag(), ledger.Try)
	if err != nil {
		t.Fatal(err)
	}
	searcher := startPod(n, "searcher", 8082)
	lock.Release()
	n.Del(n.Network, startPod(n, "busy", 8080).Call)
	n.Del(n.Network, searcher.Call)
	if left := n.Leases("web"); len(left) > 0 {
		t.Errorf("DEL leaves %v", left)
	}
}
