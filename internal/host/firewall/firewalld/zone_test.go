package firewalld

import (
	"slices"
	"testing"
)

func TestAZoneWithCalicosLinksKeepsTheirPods(t *testing.T) {
	pods := Pods{Networks: prefixes([]string{"10.1.0.0/16", "10.244.0.0/16"}), OfCalico: prefixes([]string{"10.1.0.0/16"})}
	for link, want := range map[string][]string{"cali+": {"10.244.0.0/16"}, "eth1": {"10.1.0.0/16", "10.244.0.0/16"}} {
		active := map[string]map[string][]string{"trusted": {"interfaces": {link}}}
		if got := texts(pods.unassigned(active, nil)); !slices.Equal(got, want) {
			t.Errorf("with %s in the zone trusted: got %v, want %v", link, got, want)
		}
	}
}
