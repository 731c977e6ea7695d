package differential

import (
	"path/filepath"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const dhcpSocket = "/run/dhcp.sock"

// serveDHCP starts dnsmasq outside, with one address to give, and the side's own daemon.
func serveDHCP(h *side) {
	server := h.outside.Start(nil, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--dhcp-leasefile=/run/dnsmasq.leases",
		"--dhcp-range=192.0.2.50,192.0.2.50,255.255.255.0,1h", "--dhcp-option=121,10.8.0.0/16,192.0.2.9",
		"--dhcp-vendorclass=set:ours,cleat-test", "--dhcp-option=tag:ours,3,192.0.2.7")
	h.Start(nil, filepath.Join(h.BinDir, "dhcp"), "daemon", "-socketpath", dhcpSocket)
	nettest.Eventually(h.t, "dnsmasq and the daemon", func() bool {
		_, err := h.Try("test -S " + dhcpSocket)
		return err == nil && strings.Contains(server.Log(), "IP range")
	})
}

// askServer notes the address, name and client identifier in the server's lease.
func askServer(h *side) {
	nettest.Eventually(h.t, "the server's lease", func() bool {
		h.outcomes["the server's lease"] = h.Sh("cut -d' ' -f3- /run/dnsmasq.leases")
		return h.outcomes["the server's lease"] != ""
	})
}

func dhcp(keys string) []string {
	return one("macvlan", `"ipam":{"type":"dhcp","daemonSocketPath":"`+dhcpSocket+`"`+keys+`}`)
}

var dhcpCases = []scenario{
	{name: "dhcp", prepare: serveDHCP, after: askServer, plugins: dhcp(""), want: first("192.0.2.50/24")},
	{name: "dhcp for a pod", prepare: serveDHCP, after: askServer, args: "IgnoreUnknown=1;K8S_POD_NAME=web", plugins: dhcp("")},
	{name: "dhcp provide", prepare: serveDHCP, after: askServer, args: "IgnoreUnknown=1;NAME=web",
		plugins: dhcp(`,"provide":[{"option":"host-name","fromArg":"NAME"},{"option":"vendor-class-identifier","value":"cleat-test"}]`), want: facts{"result ips 0 gateway": "192.0.2.7"}},
	{name: "dhcp request", prepare: serveDHCP, plugins: dhcp(`,"request":[{"option":"121","skipDefault":true},{"option":"subnet-mask"}]`), want: facts{"result routes 0 dst": "10.8.0.0/16"}},
	{name: "dhcp with no daemon", plugins: dhcp(""), refused: true},
}
