package feed

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/kubetest"
)

// Two keys change in turn. A slow watch and direct reads, which may be stale by the time that they count, bring the news.
const networking = "apis/networking.k8s.io/v1"

func TestNeitherWatchNorReadGoesBack(t *testing.T) {
	keys := []string{"even", "odd"}
	type answer struct {
		version int
		before  versions
	}
	for seed := range uint64(200) {
		dice, p := rand.New(rand.NewPCG(seed, 0)), progress{ahead: map[string]directRead{}}
		known := map[string]int{}
		offer := func(version int, take func(string, uint64) bool) {
			key := keys[version%2]
			if taken := take(key, uint64(version)); version != known[key] && taken != (version > known[key]) {
				t.Fatalf("seed %d: version %d after %d: taken = %t", seed, version, known[key], taken)
			}
			known[key] = max(known[key], version)
		}
		const last = 30
		var onTheirWay []answer
		for server, watched := 2, 0; watched < last; {
			switch step := dice.IntN(4); {
			case step == 0 && server < last:
				server++
			case step == 1:
				version := server - dice.IntN(2)
				onTheirWay = append(onTheirWay, answer{version, p.versions(keys[version%2])})
			case step == 2 && len(onTheirWay) > 0:
				at := dice.IntN(len(onTheirWay))
				offer(onTheirWay[at].version, func(key string, version uint64) bool {
					return p.acceptsRead(key, directRead{version: version}, onTheirWay[at].before)
				})
				onTheirWay = slices.Delete(onTheirWay, at, at+1)
			case step == 3 && watched < server:
				watched++
				offer(watched, p.acceptsEvent)
			}
		}
		if len(p.ahead) > 0 {
			t.Fatalf("seed %d: the watch has caught up, and %v is still kept", seed, p.ahead)
		}
	}
}

// Each script has the watch of policies deliver something while a pod's ADD reads one policy, at version 9.
func TestAReadOutlastsOnlyOlderNews(t *testing.T) {
	const noPolicies, bookmark = `{"metadata": {"resourceVersion": "%d"}}`, `{"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "%d"}}}`
	// An exchange answers the feed's next request. With read, the ADD comes first.
	type exchange struct {
		read   bool
		answer string
	}
	expired := `{"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}`
	for name, test := range map[string]struct {
		script          []exchange
		policies, ahead int
	}{
		"a slow list from before":   {[]exchange{{false, expired}, {true, fmt.Sprintf(noPolicies, 6)}}, 1, 1},
		"a slow list from after":    {[]exchange{{false, expired}, {true, fmt.Sprintf(noPolicies, 10)}}, 0, 0},
		"a restored server's list":  {[]exchange{{true, expired}, {false, fmt.Sprintf(noPolicies, 3)}}, 0, 0},
		"a cache that lags":         {[]exchange{{true, expired}, {false, fmt.Sprintf(noPolicies, 6)}}, 1, 1},
		"a read after a restore":    {[]exchange{{false, fmt.Sprintf(bookmark, 1000)}, {true, ""}}, 1, 1},
		"a slow list after one":     {[]exchange{{false, fmt.Sprintf(bookmark, 1000)}, {false, expired}, {true, fmt.Sprintf(noPolicies, 6)}}, 1, 1},
		"a bookmark from before":    {[]exchange{{true, fmt.Sprintf(bookmark, 8)}}, 1, 1},
		"a bookmark that caught up": {[]exchange{{true, fmt.Sprintf(bookmark, 9)}}, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			address, asked := kubetest.Scripted(t, kube.Path(networking, "", "networkpolicies", ""), false, func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == kube.Path(networking, "shop", "networkpolicies", "") {
					fmt.Fprint(w, `{"metadata": {"resourceVersion": "9"}, "items": [{"metadata": {"namespace": "shop", "name": "deny"}}]}`)
				} else {
					fmt.Fprint(w, `{}`)
				}
			})
			client, err := kube.Connect(kube.Access{Server: address})
			if err != nil {
				t.Fatal(err)
			}
			var mu sync.Mutex
			cluster := policy.NewCluster("node")
			feed := New(client, func(change func(*policy.Cluster)) {
				mu.Lock()
				defer mu.Unlock()
				change(cluster)
			})
			policies := feed.kinds[0]
			ctx := t.Context()
			go policies.follow(ctx)

			(<-asked).Send(fmt.Sprintf(noPolicies, 5))
			for _, step := range test.script {
				request := <-asked
				if step.read {
					if err := feed.CatchUp(ctx, ledger.Pod{Namespace: "shop", Name: "db"}, false)(); err != nil {
						t.Error(err)
					}
				}
				request.Send(step.answer)
			}
			// The feed asks again once it has dealt with that.
			<-asked
			feed.Update(func(c *policy.Cluster) {
				if c.Policies() != test.policies || len(policies.state().ahead) != test.ahead {
					t.Errorf("got %d policies and %d reads kept, want %d and %d", c.Policies(), len(policies.state().ahead), test.policies, test.ahead)
				}
			})
		})
	}
}
