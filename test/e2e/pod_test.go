//go:build e2e

package e2e

import (
	_ "embed"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

//go:embed testdata/serve.sh
var serve string

// pod is somewhere to connect from and to. Reaching it needs no API server.
type pod struct {
	name, node string
	// addresses has one for each family, IPv4 first.
	addresses []string
	// netns is its namespace's path on the node, or empty for the node's own.
	netns string
}

// host stands for a node's own network.
func host(node string) pod { return pod{name: node, node: node, addresses: nodeAddresses[node]} }

// podYAML describes a pod that runs serve.sh, has the label app=NAME, and publishes hostPort unless that is 0.
func podYAML(name, node string, hostPort int) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {app: %[1]s}}
spec:
  nodeName: %s
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  containers:
    - {name: web, image: "bed.local/busybox:1", command: [sh, -c, %q], ports: [{name: web, containerPort: 80, hostPort: %d}]}
`, name, node, serve, hostPort)
}

func (c *cluster) startPod(name, node string, hostPort int) pod {
	c.t.Helper()
	c.create(podYAML(name, node, hostPort))
	return c.findPod(name, node)
}

// findPod waits until a pod answers in one of the node's namespaces.
func (c *cluster) findPod(name, node string) pod {
	c.t.Helper()
	found := strings.Fields(c.awaitOn(node, "pod "+name, fmt.Sprintf(`for netns in /run/netns/*; do
		if nsenter --net=$netns %s http://127.0.0.1/cgi-bin/who | grep -q '^%s '; then
			echo $netns
			nsenter --net=$netns ip -oneline addr show dev eth0 scope global | awk -F '[ /]+' '{print $4}'
			exit
		fi
	done; exit 1`, curl, name)))
	return pod{name: name, node: node, netns: found[0], addresses: found[1:]}
}

// startOutside adds a host beyond the cluster, which has no route to any pod.
func (c *cluster) startOutside() pod {
	c.t.Helper()
	c.bed("bare", "outside")
	return pod{name: "outside", node: "outside", addresses: strings.Fields(c.on("outside", `
		testdata/serve.sh /run </dev/null >/dev/null 2>&1 &
		ip -oneline addr show dev eth0 scope global | awk -F '[ /]+' '{print $4}'`))}
}

// command returns a command line that runs in the pod's network.
func (p pod) command(line string) string {
	if p.netns == "" {
		return line
	}
	return "nsenter --net=" + p.netns + " " + line
}

const curl = "curl --silent --show-error --fail --globoff --noproxy '*' --max-time 5"

// reaches connects once. The server must answer, and see the client as source unless that is empty.
func (c *cluster) reaches(from pod, address string, port int, server pod, source string) error {
	target := net.JoinHostPort(address, strconv.Itoa(port))
	answer, err := c.tryOn(from.node, from.command(curl+" 'http://"+target+"/cgi-bin/who'"))
	if err != nil {
		return fmt.Errorf("%s to %s: %w", from.name, target, err)
	}
	name, client, _ := strings.Cut(answer, " ")
	seen, _ := netip.ParseAddr(strings.Trim(client, "[]"))
	if name != server.name || source != "" && seen.Unmap().String() != source {
		return fmt.Errorf("%s to %s: got the answer %q, want %s to see %q", from.name, target, answer, server.name, source)
	}
	return nil
}

// talk has two pods connect to each other in every family, with their source addresses kept.
func (c *cluster) talk(a, b pod) (err error) {
	for i := range a.addresses {
		err = errors.Join(err,
			c.reaches(a, b.addresses[i], 80, b, a.addresses[i]), c.reaches(b, a.addresses[i], 80, a, b.addresses[i]))
	}
	return err
}

var pingReply = regexp.MustCompile(`seq=(\d+) `)

// withoutLoss pings 50 times a second in every family while action runs, and fails the test if any ping is lost.
func (c *cluster) withoutLoss(from, to pod, action func()) {
	c.t.Helper()
	c.withoutLossOf(56, from, to, action)
}

// withoutLossOf is withoutLoss for pings with this many bytes of data.
func (c *cluster) withoutLossOf(size int, from, to pod, action func()) {
	c.t.Helper()
	// No later reply would show up an outage at the end as a gap, so wait for some.
	awaitReplies := func(log string) {
		c.awaitOn(from.node, "replies to ping", fmt.Sprintf(
			`n=$(grep -c seq= %[1]s || true); sleep 0.3; test $(grep -c seq= %[1]s) -gt $((n + 3))`, log))
	}
	pids := map[string]string{}
	for _, address := range to.addresses {
		log, ping := "/run/ping-"+address, fmt.Sprintf("busybox ping -i 0.02 -c 30000 -s %d %s", size, address)
		pids[log] = c.on(from.node, from.command(ping)+" </dev/null >"+log+" 2>&1 & echo $!")
		awaitReplies(log)
	}
	action()
	for log, pid := range pids {
		awaitReplies(log)
		var replies []int
		for _, match := range pingReply.FindAllStringSubmatch(c.on(from.node, "kill "+pid+"; cat "+log), -1) {
			seq, _ := strconv.Atoi(match[1])
			replies = append(replies, seq)
		}
		slices.Sort(replies)
		replies = slices.Compact(replies)
		if sent := slices.Max(replies) + 1; len(replies) != sent {
			c.t.Errorf("%s to %s: %d of %d pings were lost (%s)", from.name, to.name, sent-len(replies), sent, log)
		}
	}
}
