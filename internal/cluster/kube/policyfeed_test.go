package kube

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// Two keys change in turn. A slow watch and direct reads, which may be stale by the time that they count, bring the news.
func TestNeitherWatchNorReadGoesBack(t *testing.T) {
	meta := func(version int) Meta { return Meta{ResourceVersion: strconv.Itoa(version)} }
	keys := []string{"even", "odd"}
	for seed := range uint64(200) {
		dice, p := rand.New(rand.NewPCG(seed, 0)), progress{ahead: map[string]uint64{}}
		known := map[string]int{}
		offer := func(version int, take func(string, Meta) bool) {
			key := keys[version%2]
			if taken := take(key, meta(version)); taken != (version > known[key]) {
				t.Fatalf("seed %d: version %d after %d: taken = %t", seed, version, known[key], taken)
			}
			known[key] = max(known[key], version)
		}
		const last = 30
		for version := 1; version <= last; version++ {
			for range dice.IntN(3) {
				offer(1+dice.IntN(last), p.overtakes)
			}
			offer(version, p.heeds)
		}
		if len(p.ahead) > 0 {
			t.Fatalf("seed %d: the watch has caught up, and %v is still kept", seed, p.ahead)
		}
	}
}

// The list was taken before the pod's policy was made, and arrives after the pod's ADD has read that.
func TestASlowListTakesNoPolicyFromANewPod(t *testing.T) {
	listing, watching, held := make(chan struct{}), make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(held) })
	var lists, reads atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		all, watch := r.URL.Path == Path(networking, "", "networkpolicies", ""), r.URL.Query().Has("watch")
		switch {
		case watch && lists.Load() == 1:
			w.WriteHeader(http.StatusGone)
		case watch:
			close(watching)
			<-r.Context().Done()
		case all:
			if lists.Add(1) == 2 {
				close(listing)
				<-held
			}
			fmt.Fprint(w, `{"metadata": {"resourceVersion": "5"}}`)
		case r.URL.Path == Path(networking, "shop", "networkpolicies", ""):
			if reads.Add(1) == 2 {
				release()
			}
			fmt.Fprint(w, `{"metadata": {"resourceVersion": "9"}, "items": [{"metadata": {"namespace": "shop", "name": "deny"}}]}`)
		default:
			fmt.Fprint(w, `{}`)
		}
	}))
	defer server.Close()
	client, err := Connect(Access{Server: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	var mu sync.Mutex
	cluster := policy.NewCluster("node")
	feed := PolicyFeed{Client: client, Update: func(change func(*policy.Cluster)) {
		mu.Lock()
		defer mu.Unlock()
		change(cluster)
	}}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go feed.policyFeed().Follow(ctx, client)

	<-listing
	err = feed.CatchUp(ctx, ledger.Pod{Namespace: "shop", Name: "db"})
	release()
	<-watching
	feed.Update(func(c *policy.Cluster) {
		if err != nil || c.Policies() != 1 {
			t.Errorf("got %d policies and the error %v, want the one that was read", c.Policies(), err)
		}
	})
}
