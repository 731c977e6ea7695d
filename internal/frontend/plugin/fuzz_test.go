package plugin

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
)

// ownPath is a CNI_PATH on which every type is this program, and so runs in this process.
func ownPath(f *testing.F) string {
	dir := f.TempDir()
	self, err := os.Executable()
	for _, name := range Names() {
		if err == nil {
			err = os.Symlink(self, filepath.Join(dir, name))
		}
	}
	if err != nil {
		f.Fatal(err)
	}
	return dir
}

// prepareOnly goes as far as an ADD does before it touches the host.
func prepareOnly(name, cniPath, args string, config []byte) (*call, error) {
	env := map[string]string{"CNI_CONTAINERID": "c", "CNI_NETNS": "/none", "CNI_IFNAME": "eth0", "CNI_PATH": cniPath, "CNI_ARGS": args}
	c := &call{plugin: name, verb: "ADD", getenv: func(key string) string { return env[key] }}
	if err := c.read(bytes.NewReader(config)); err != nil {
		return c, err
	}
	kind, _ := typeNamed(name)
	c.hints(kind.source(c)) // All that DEL reads.
	return c, c.prepare(kind.new())
}

func FuzzConfiguration(f *testing.F) {
	const (
		leased = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24","rangeStart":"10.1.0.9","gateway":"10.1.0.2"}],[{"subnet":"fd00::/64"}]],"routes":[{"dst":"::/0","table":5}]}`
		prev   = `"prevResult":{"interfaces":[{"name":"eth0","sandbox":"/none"}],"ips":[{"address":"10.1.0.9/24","interface":0}]}`
	)
	for _, keys := range []string{
		leased + `,"isGateway":true,"ipMasq":true,"mtu":1400,"vlan":5,"vlanTrunk":[{"id":1},{"minID":3,"maxID":9}],"args":{"cni":{"ips":["10.1.0.20"]}}`,
		`"ipam":{"type":"static","addresses":[{"address":"10.1.0.9/24","gateway":"10.1.0.1"}]},"masterSubnet":"10.0.0.0/8","mode":"l2","vlanId":1,"owner":0,"pciBusID":"0000:00:01.0"`,
		`"ipam":{"type":"whereabouts","range":"10.1.0.5-10.1.0.9/24","exclude":["10.1.0.6/32"]},"master":"eth0"`,
		`"ipam":{"type":"calico-ipam","assign_ipv6":"true"},"policy":{"type":"k8s"},"clusterNetwork":"net","delegate":{"hairpinMode":true}`,
		prev + `,"subnets":["10.2.0.0/24"],"snat":true,"conditionsV4":["-s","1.2.3.4"],"runtimeConfig":{"portMappings":[{"hostPort":1,"containerPort":2,"hostIP":"::"}],"bandwidth":{"ingressRate":80}}`,
		prev + `,"sysctl":{"net.ipv4.conf.IFNAME.forwarding":"1"},"mac":"02:00:00:00:00:01","gateways":["10.1.0.1"],"vrfname":"blue","ingressPolicy":"isolated"`,
	} {
		f.Add([]byte(`{"cniVersion":"1.1.0","name":"net",` + keys + `}`))
	}
	path := ownPath(f)
	f.Fuzz(func(t *testing.T, config []byte) {
		for _, name := range Names() {
			_, err := prepareOnly(name, path, "", config)
			if err != nil && cni.CodeOf(err) == cni.Internal {
				t.Errorf("%s refuses with no code of its own: %v", name, err)
			}
			if _, marked := prepareOnly(name, path, "", append([]byte("\ufeff"), config...)); (marked == nil) != (err == nil) && !bytes.HasPrefix(config, []byte("\ufeff")) {
				t.Errorf("%s answers %v, and with a byte-order mark %v", name, err, marked)
			}
		}
		Examine(config, "net", "1.1.0", path)
	})
}

func FuzzArgs(f *testing.F) {
	f.Add("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_UID=1;IP=10.1.0.9/24,fd00::9/64;GATEWAY=10.1.0.1;MAC=02:00:00:00:00:01")
	f.Add("IP=10.1.0.9;;=;MAC")
	path := ownPath(f)
	f.Fuzz(func(t *testing.T, args string) {
		for _, ipam := range []string{`"host-local","subnet":"10.1.0.0/24"`, `"static","addresses":[{"address":"10.2.0.9/24"}]`} {
			c, err := prepareOnly("bridge", path, args, []byte(`{"cniVersion":"1.1.0","name":"net","ipam":{"type":`+ipam+`}}`))
			// The configuration is sound, so any fault is the variable's.
			if err != nil && !strings.Contains(err.Error(), "CNI_ARGS") {
				t.Errorf("the refusal %q does not blame CNI_ARGS", err)
			}
			// A delegate is given the list, and must find the same values in it.
			var passed []string
			for _, pair := range c.argList() {
				passed = append(passed, pair[0]+"="+pair[1])
			}
			if delegate := (&call{args: strings.Join(passed, ";")}); delegate.pod() != c.pod() {
				t.Errorf("the pod is %+v, and for a delegate %+v", c.pod(), delegate.pod())
			}
		}
	})
}
