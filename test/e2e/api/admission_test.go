//go:build e2e

package api

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestATokenIsConfinedToItsNode(t *testing.T) {
	s := newSite(t)
	own, other := s.newPolicedNode(native), s.newPolicedNode(native)
	mine, theirs := own.declare("mine", labels{"app": "web"}), other.declare("theirs", nil)
	must(server.Patch("/api/v1/nodes/"+own.name+"/status", object{"status": object{"conditions": []object{{"type": "Ready", "status": "True"}}}}))
	try := func(command string) string {
		return own.Sh("%s --kubeconfig %s --cache-dir /run/kubectl %s 2>&1 || true", kubernetesProgram("kubectl"), kubeconfig, command)
	}
	patch := func(path, change string) string {
		own.WriteFile("/run/change.json", change)
		return own.Sh(`curl -sS --noproxy '*' --cacert %s -X PATCH -H "Authorization: Bearer %s" -H 'Content-Type: application/merge-patch+json' -d @/run/change.json %s%s/status | jq -r '.message // "allowed"'`,
			filepath.Join(filepath.Dir(server.Kubeconfig), "apiserver.crt"), own.token, nettest.APIServerURL, path)
	}
	annotation := func(key string) string { return fmt.Sprintf(`{"metadata": {"annotations": {%q: "192.0.2.99"}}}`, key) }
	const publicIP, elsewhere, foreignKey, status = "flannel.alpha.coreos.com/public-ip", "only about its own node", "only Cleat's own annotations", "may change no status"
	ownNode, otherNode := "/api/v1/nodes/"+own.name, "/api/v1/nodes/"+other.name
	nettest.Eventually(t, "the policy", func() bool { return strings.Contains(patch(otherNode, annotation(publicIP)), elsewhere) })

	for _, test := range [][3]string{
		{ownNode, annotation(publicIP), "allowed"},
		{ownNode, `{"metadata": {"annotations": {"` + publicIP + `": null}}}`, "allowed"},
		{ownNode, annotation(publicIP + "-overwrite"), foreignKey},
		{ownNode, `{"metadata": {"labels": {"role": "trusted"}}}`, "labels"},
		{ownNode, `{"metadata": {"finalizers": ["cleat.invalid/test"]}}`, "other metadata"},
		{ownNode, `{"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.99"}]}}`, status},
		{ownNode, `{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, status},
		{ownNode, `{"status": {"conditions": null}}`, status},
		{ownNode, `{"status": {"conditions": [{"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "False"}]}}`, "allowed"},
		{mine.path(), annotation(statusKey), "allowed"},
		{mine.path(), annotation(networksKey), foreignKey},
		{mine.path(), `{"metadata": {"labels": {"app": "db"}}}`, "labels"},
		{mine.path(), `{"metadata": {"labels": null}}`, "labels"},
		{mine.path(), `{"status": {"podIP": "10.244.99.2", "podIPs": [{"ip": "10.244.99.2"}]}}`, status},
		{mine.path(), `{"status": {"conditions": [{"type": "NetworkUnavailable", "status": "True"}]}}`, status},
		{mine.path(), `{"status": {"conditions": [{"type": "cleat.secondary-addresses", "status": "True"}]}}`, "allowed"},
		{mine.path(), `{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}`, status},
		{theirs.path(), annotation(statusKey), elsewhere},
	} {
		if got := patch(test[0], test[1]); !strings.Contains(got, test[2]) {
			t.Errorf("%s with %s: got %q, want %q", test[0], test[1], got, test[2])
		}
	}
	for node, want := range map[string]string{own.name: "created", other.name: elsewhere} {
		own.WriteFile("/run/event.json", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "e"}, "involvedObject": {"namespace": %q}, "source": {"host": %q}}`, s.namespace, node))
		s.requireIn(try("create --validate=false -n "+s.namespace+" -f /run/event.json"), want)
	}
}
