// Package networks tests pods with several networks, and Calico's routed pods,
// as far as that needs no API server.
package networks

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The tests mostly wait for the kernel.
	_ = flag.Set("test.parallel", "8")
	os.Exit(nettest.MainWithAgent(m.Run))
}

const (
	reference = "/usr/lib/cni"
	capable   = `"capabilities":{"portMappings":true,"bandwidth":true,"ips":true,"mac":true}`
)

// plugin returns a plugin's object, with every capability.
func plugin(kind string, keys ...string) string {
	return fmt.Sprintf(`{"type":%q,%s}`, kind, strings.Join(append([]string{capable}, keys...), ","))
}

func list(name string, plugins ...string) string { return listAt("1.0.0", name, plugins...) }

func listAt(version, name string, plugins ...string) string {
	return fmt.Sprintf(`{"cniVersion":%q,"name":%q,"plugins":[%s]}`, version, name, strings.Join(plugins, ","))
}

// leasing returns an ipam key for 10.N.0.0/24.
func leasing(n int) string {
	return fmt.Sprintf(`"ipam":{"type":"host-local","subnet":"10.%d.0.0/24","routes":[{"dst":"0.0.0.0/0"}]}`, n)
}

func multus(keys ...string) string { return listAt("1.1.0", "multi", plugin("multus", keys...)) }

func delegating(networks ...string) string {
	return multus(`"delegates":[` + strings.Join(networks, ",") + `]`)
}

// node is a host with a plugin directory of its own, and its state before the test.
type node struct {
	*nettest.Host
	t       *testing.T
	outside *nettest.Container
	clean   []string
}

// newNode makes the test parallel.
func newNode(t *testing.T) *node {
	t.Helper()
	t.Parallel()
	n := equip(t, nettest.NewHost(t, nettest.Plugins))
	n.outside = n.Uplink()
	n.clean = n.state()
	return n
}

// equip hides the directories that the plugins use by default. Debian's plugins are there too, as ref-NAME.
func equip(t *testing.T, h *nettest.Host) *node {
	t.Helper()
	h.BinDir = "/var/lib/plugins"
	h.Sh(`mount -t tmpfs tmpfs /opt; mount -t tmpfs tmpfs /var/log
		mkdir %[1]s /run/spy; touch /run/calls; ln -s %[2]s/* %[1]s
		for name in ptp macvlan bridge host-local static tuning portmap; do ln -s %[3]s/$name %[1]s/ref-$name; done`, h.BinDir, nettest.Plugins, reference)
	return &node{Host: h, t: t}
}

// state is a snapshot without what a network shares.
func (n *node) state() (facts []string) {
	shared := regexp.MustCompile(`/cleat/(shared/|lock$)|/lock$|last_reserved_ip|^$`)
	for _, fact := range n.Snapshot() {
		if !shared.MatchString(fact) {
			facts = append(facts, fact)
		}
	}
	return facts
}

// isClean wants the node as it was, and nothing but lo in the pods.
func (n *node) isClean(pods ...*pod) {
	n.t.Helper()
	if diff := cmp.Diff(n.clean, n.state()); diff != "" {
		n.t.Fatalf("the node has changed (-before +after):\n%s\n%s", diff, n.Cleat("events | tail -n 20"))
	}
	for _, p := range pods {
		equal(n.t, "the links of "+p.ID, p.links(), "lo")
	}
}

func (n *node) write(path, text string) {
	n.t.Helper()
	n.Must(func() error {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	})
}

// spy adds a third party that notes its calls, runs /run/spy/NAME.before-VERB if
// that exists, and then runs the program given, or else passes prevResult on.
func (n *node) spy(name, program string) {
	n.t.Helper()
	n.Script(name, fmt.Sprintf(`me=/run/spy/%[1]s program=%[2]s
		echo $CNI_COMMAND %[1]s $CNI_IFNAME >>/run/calls
		input=$(cat); printf %%s "$input" >$me.$CNI_COMMAND; env | grep ^CNI_ | sort >$me.$CNI_COMMAND.env
		test ! -e $me.before-$CNI_COMMAND || . $me.before-$CNI_COMMAND
		case $CNI_COMMAND:$program in
		*:?*) printf %%s "$input" | $program;;
		ADD:) printf %%s "$input" | jq '.prevResult // {cniVersion}';;
		esac`, name, program))
}

const refuse = `echo '{"code":11,"msg":"not now: '$CNI_COMMAND'"}'; exit 1`

// before gives a spy something to do first. An empty script is nothing.
func (n *node) before(name, verb, script string) {
	n.t.Helper()
	n.write("/run/spy/"+name+".before-"+verb, script)
}

// calls returns those that the spies have had since it was last asked.
func (n *node) calls() string {
	n.t.Helper()
	return n.Sh("paste -sd, /run/calls; : >/run/calls")
}

// given returns part of the input of a spy's latest call of a verb.
func (n *node) given(name, verb, filter string) string {
	n.t.Helper()
	return n.Sh("jq -cS '%s' /run/spy/%s.%s", filter, name, verb)
}

// gc sends GC with a list of containers' eth0.
func (n *node) gc(network string, keep ...string) {
	n.t.Helper()
	entries := make([]string, len(keep))
	for i, id := range keep {
		entries[i] = fmt.Sprintf(`{"containerID":%q,"ifname":"eth0"}`, id)
	}
	if _, err := n.Chain("GC", network, nettest.Call{Extra: `{"cni.dev/valid-attachments":[` + strings.Join(entries, ",") + `]}`}); err != nil {
		n.t.Fatal(err)
	}
}

// pod is a container that answers on port 80.
type pod struct {
	*nettest.Container
	node    *node
	network string
	call    nettest.Call
	result  nettest.Result
}

func (n *node) pod(id, network string) *pod {
	n.t.Helper()
	p := &pod{Container: n.NewContainer(id), node: n, network: network}
	p.call = p.Call()
	p.Serve(id, 80)
	return p
}

// named makes it a sandbox of a pod.
func (p *pod) named(namespace, name string) *pod {
	p.call.Args = fmt.Sprintf("IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_INFRA_CONTAINER_ID=%s", namespace, name, p.ID)
	return p
}

// wanting asks for rate limits and host ports.
func (p *pod) wanting(ports ...int) *pod {
	p.call.Runtime = `{"bandwidth":{"ingressRate":80000000,"ingressBurst":800000,"egressRate":90000000,"egressBurst":900000},` + p.call.Publish(ports...).Runtime[1:]
	return p
}

func (p *pod) try(verb string) error {
	call := p.call
	if verb == "CHECK" {
		call.Prev = p.result.Raw
	}
	result, err := p.node.Chain(verb, p.network, call)
	if verb == "ADD" {
		p.result = result
	}
	return err
}

func (p *pod) must(verbs ...string) *pod {
	p.node.t.Helper()
	for _, verb := range verbs {
		if err := p.try(verb); err != nil {
			p.node.t.Fatalf("%s: %v", p.ID, err)
		}
	}
	return p
}

func (p *pod) links() string { return p.Sh("ip -brief link | sed 's/[@ ].*//' | sort | xargs") }

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// says wants each of the words in the text, and none that starts with "!".
func says(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if bare, absent := strings.CutPrefix(word, "!"); strings.Contains(text, bare) == absent {
			t.Errorf("want %q in:\n%s", word, text)
		}
	}
}

// refused wants an error answer with this code and these words.
func refused(t *testing.T, err error, code int, words ...string) {
	t.Helper()
	if answer, ok := errors.AsType[*nettest.Error](err); !ok || answer.Code != code {
		t.Errorf("got %.400v, want code %d and %q", err, code, words)
	} else {
		says(t, answer.Msg, words...)
	}
}
