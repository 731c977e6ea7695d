package agent

import (
	"strings"
	"testing"
)

// An overlay's routes cover the node's subnet, and its link has an address and a smaller MTU. None of that is a finding.
func TestDoctorIsQuietAboutAnOverlay(t *testing.T) {
	t.Parallel()
	for name, netConf := range map[string]string{"vxlan": dualStack(vxlan), "udp": ipv4(udp)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, _ := newSite(t, netConf).pair()
			c := a.NewContainer("p")
			c.Serve("p", 80)
			a.Add(conflist("pods", `{"type": "cleat", "capabilities": {"portMappings": true}}`), c.Call().Publish(8080))
			said := a.Cleat("doctor --probe --conf-dir /run/none | grep -E '^[a-z]+ +(routing|mtu|ports|probe) '")
			if strings.Count(said, "ok   ") != strings.Count(said, "\n")+1 || !strings.Contains(said, "from another link") {
				t.Fatalf("the doctor says:\n%s", said)
			}
		})
	}
}
