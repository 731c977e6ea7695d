// Demo drives the real plugins in throw-away namespaces: a container dies with
// no DEL, and its replacement gets its port with nothing left over.
package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	network = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
  {"type": "cleat", "subnets": ["10.89.0.0/24"], "capabilities": {"portMappings": true}}]}`
	hostPort = 8080
	confined = "CLEAT_DEMO_CONFINED"
)

func main() {
	p := new(nettest.Program)
	defer p.Close()
	if len(os.Args) != 2 {
		p.Fatalf("usage: demo PATH-TO-CLEAT")
	}
	if os.Geteuid() != 0 && os.Getenv(confined) == "" {
		becomeRoot(p)
		return
	}
	plugins := filepath.Join(p.TempDir(), "plugins")
	if out, err := exec.Command(os.Args[1], "install", "--agent=false", "--bin-dir", plugins).CombinedOutput(); err != nil {
		p.Fatalf("install the plugins: %v\n%s", err, out)
	}
	(&demo{p, nettest.NewHost(p, plugins)}).run()
}

// becomeRoot runs the demo again as root of a user namespace.
func becomeRoot(p *nettest.Program) {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), confined+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	if err := cmd.Run(); err != nil {
		p.Fatalf("demo: %v\nWhere users may not make namespaces, run it as root; it still changes only its own.", err)
	}
}

type demo struct {
	*nettest.Program
	host *nettest.Host
}

func (d *demo) run() {
	step("On a host made of namespaces, this network:\n\n%s", network)

	step("Attach two containers. The first publishes port %d.", hostPort)
	first, firstCall := d.attach("web-1", hostPort)
	client, clientCall := d.attach("client")
	d.cleat("ps")
	d.fetch(client, "web-1")

	step("Destroy web-1 as a crashed runtime would, with no DEL.")
	first.Destroy()
	nettest.Eventually(d, "the end of web-1", func() bool { return d.host.States()["web-1"] == "dead" })
	d.cleat("ps")

	step("Start its replacement on the same port.")
	_, secondCall := d.attach("web-2", hostPort)
	d.cleat("ps")
	d.fetch(client, "web-2")
	d.holds("10.89.0.3", "10.89.0.4")

	step("What happened, and why:")
	d.cleat("events")

	step("Delete all three, web-1 late, with no namespace and no ports given.")
	for _, call := range []nettest.Call{firstCall, clientCall, secondCall} {
		d.host.Del(network, nettest.Call{ID: call.ID, IfName: call.IfName})
	}
	d.holds()
}

func step(format string, args ...any) { fmt.Printf("\n== "+format+"\n", args...) }

func (d *demo) attach(name string, ports ...int) (*nettest.Container, nettest.Call) {
	container := d.host.NewContainer(name)
	container.Serve(name, 80)
	call := container.Call().Publish(ports...)
	d.host.Add(network, call)
	return container, call
}

func (d *demo) cleat(command string) {
	fmt.Printf("\n$ cleat %s\n%s\n", command, d.host.Cleat(command))
}

func (d *demo) fetch(client *nettest.Container, want string) {
	fmt.Println()
	for _, from := range []struct {
		*nettest.Namespace
		name, address string
	}{{d.host.Namespace, "the host", "127.0.0.1"}, {client.Namespace, "client", "10.89.0.1"}} {
		reply, err := from.Fetch("tcp", from.address, hostPort, 10*time.Second)
		if err != nil || reply.Name != want {
			d.Fatalf("from %s: got an answer from %q (%v), want %q", from.name, reply.Name, err, want)
		}
		fmt.Printf("From %s, %s:%d answers: %s\n", from.name, from.address, hostPort, reply.Name)
	}
}

// holds shows what is on the host, and stops unless it is all for these addresses.
func (d *demo) holds(addresses ...string) {
	leases, veths, inRules := d.host.Leases("web"), d.veths(), d.addressesInRules()
	fmt.Printf("\nLeases: %v   Addresses in the firewall: %v   Veths: %d\n", leases, inRules, veths)
	if !slices.Equal(leases, addresses) || !slices.Equal(inRules, addresses) || veths != len(addresses) {
		d.Fatalf("that is not what %v need", addresses)
	}
	fmt.Println("Nothing is left over.")
}

func (d *demo) veths() int {
	return strings.Count(d.host.Sh("cat /proc/thread-self/net/dev"), "veth")
}
