package kube

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/kubetest"
)

func scripted(t *testing.T, streaming bool, other http.HandlerFunc) (*Client, <-chan kubetest.Request) {
	address, asked := kubetest.Scripted(t, "/things", streaming, other)
	client, err := Connect(Access{Server: address})
	if err != nil {
		t.Fatal(err)
	}
	return client, asked
}

type thing struct{ Metadata Meta }

func (t thing) Identity() Meta { return t.Metadata }

// followNames sends each list and each change as a line.
func followNames(ctx context.Context, client *Client) <-chan string {
	news := make(chan string, 10)
	go Feed[thing]{
		Path: "/things",
		Replace: func(all []thing, version string) {
			text := "list " + version
			for _, one := range all {
				text += " " + one.Metadata.Name
			}
			news <- text
		},
		Change: func(one thing, deleted bool) { news <- fmt.Sprint(one.Metadata.Name, " ", deleted) },
	}.Follow(ctx, client)
	return news
}

func want[T comparable](t *testing.T, what string, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Fatalf("%s: got %v, want %v", what, got, wanted)
	}
}

func event(kind, name string, version int) string {
	return fmt.Sprintf(`{"type": %q, "object": {"metadata": {"name": %q, "resourceVersion": "%d"}}}`, kind, name, version)
}

func listOf(name string, version int) string {
	return fmt.Sprintf(`{"kind": "List", "items": [{"metadata": {"name": %q}, "spec": {"a": [1]}}], "metadata": {"resourceVersion": "%d"}}`, name, version)
}

func TestAListComesFromTheCacheAndWaitsAsItIsTold(t *testing.T) {
	t.Parallel()
	client, asked := scripted(t, false, nil)
	news := followNames(t.Context(), client)
	first := <-asked
	want(t, "the version of the first list", first.Get("resourceVersion"), "0")
	refused := time.Now()
	first.Refuse(http.StatusTooManyRequests, "2")
	second := <-asked
	want(t, "the wait lasted as long as Retry-After", time.Since(refused) >= 2*time.Second, true)
	second.Send(listOf("a", 5))
	want(t, "the news", <-news, "list 5 a")
	watch := <-asked
	want(t, "the version of the watch", watch.Get("resourceVersion"), "5")
	watch.Send(event("DELETED", "a", 6))
	want(t, "the news", <-news, "a true")
	want(t, "the version of the next watch", (<-asked).Get("resourceVersion"), "6")
}

func TestAListComesAsAWatchWhereTheServerCanSendOne(t *testing.T) {
	t.Parallel()
	client, asked := scripted(t, true, nil)
	news := followNames(t.Context(), client)
	const end = `{"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7", "annotations": {"k8s.io/initial-events-end": "true"}}}}`
	(<-asked).Hold(event("ADDED", "a", 3) + end + event("ADDED", "b", 8))
	want(t, "the news", <-news, "list 7 a")
	want(t, "the news", <-news, "b false")
	last, err := client.LastContact()
	want(t, "there is contact", err == nil && !last.IsZero(), true)
}

func TestAServerThatWasAwayIsListedAfresh(t *testing.T) {
	t.Parallel()
	client, asked := scripted(t, false, nil)
	news := followNames(t.Context(), client)
	(<-asked).Send(listOf("a", 500))
	(<-asked).Send(event("MODIFIED", "a", 501))
	watch := <-asked
	before := time.Now()
	watch.Refuse(http.StatusBadGateway, "")
	list := <-asked
	last, err := client.LastContact()
	want(t, "the contact is lost, as of the last event", err != nil && !last.IsZero() && last.Before(before), true)
	want(t, "the request", list.Encode(), "limit=500")
	list.Send(listOf("restored", 20))
	want(t, "the news", strings.Join([]string{<-news, <-news, <-news}, "; "), "list 500 a; a false; list 20 restored")
	want(t, "the version of the watch", (<-asked).Get("resourceVersion"), "20")
	last, err = client.LastContact()
	want(t, "the contact is back", err == nil && last.After(before), true)
}

func TestAProbeFindsAWatchThatHasDiedInSilence(t *testing.T) {
	t.Parallel()
	client, asked := scripted(t, false, func(w http.ResponseWriter, r *http.Request) {
		// A server that has lost etcd answers all that needs no storage.
		if strings.HasPrefix(r.URL.Path, "/api/v1/") {
			w.WriteHeader(http.StatusGatewayTimeout)
		}
	})
	news := followNames(t.Context(), client)
	(<-asked).Send(listOf("a", 5))
	watch := <-asked
	end := make(chan struct{})
	watch.Answer <- func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, event("MODIFIED", "a", 6))
		w.(http.Flusher).Flush()
		<-end
	}
	want(t, "the news", <-news+"; "+<-news, "list 5 a; a false")
	client.probe(t.Context())
	_, err := client.LastContact()
	close(end)
	want(t, "the contact is lost", err != nil, true)
	list := <-asked
	want(t, "the request after that watch", list.Encode(), "limit=500")
}
