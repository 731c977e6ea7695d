package kube

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/kubetest"
)

var widgets = CustomKind{Group: "example.com", Resource: "widgets", Versions: []string{"v2", "v1"}}

func TestAKindOutlastsAMomentWithNoServedVersion(t *testing.T) {
	address, asked := kubetest.Scripted(t, definitionsPath, false, http.NotFound)
	client, err := Connect(Access{Server: address})
	if err != nil {
		t.Fatal(err)
	}
	used := make(chan string, 10)
	go client.FollowKind(t.Context(), widgets, func(apiVersion string) { used <- apiVersion })
	event := func(kind, version string, served bool) string {
		return fmt.Sprintf(`{"type": %q, "object": {"metadata": {"name": "widgets.example.com", "resourceVersion": "2"},
			"spec": {"versions": [{"name": %q, "served": %t}]},
			"status": {"conditions": [{"type": "Established", "status": "True"}]}}}`, kind, version, served)
	}
	(<-asked).Send(`{}`)
	(<-asked).Send(`{"metadata": {"resourceVersion": "1"}}`)
	(<-asked).Hold(event("ADDED", "v1", true) + event("MODIFIED", "v1", false) + event("MODIFIED", "v2", true) + event("DELETED", "v2", true))
	expect.Equal(t, "the versions", []string{<-used, <-used, <-used, <-used, <-used},
		[]string{"", "example.com/v1", "example.com/v1", "example.com/v2", ""})
}

func TestAServerThatIsStartingSaysNothingOfAKind(t *testing.T) {
	// It becomes ready just after its first answer.
	var ready atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch wasReady := ready.Swap(true); {
		case !wasReady && r.URL.Path == "/readyz":
			w.WriteHeader(http.StatusInternalServerError)
		case !wasReady:
			http.NotFound(w, r)
		default:
			fmt.Fprint(w, `{"versions": [{"version": "v1"}], "resources": [{"name": "widgets"}]}`)
		}
	}))
	defer server.Close()
	client, err := Connect(Access{Server: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	served, err := client.discover(t.Context(), widgets)
	if err != nil {
		t.Fatal(err)
	}
	expect.Equal(t, "the versions", served, []string{"v1"})
}
