package main

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	statusNodes, statusRounds     = 5000, 3
	statusTarget, bedStatusTarget = 30 * time.Second, 2 * time.Second
	// nodeDelay is how long a simulated node takes to answer. That is about what starting the query takes on a real one.
	nodeDelay = 300 * time.Millisecond
)

// measureStatus times `kubectl cleat status` through a real API server. One simulated kubelet stands for all nodes, and gives the
// answer of a real agent.
func measureStatus(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, `kubectl cleat status` is left out of this run.**", err
	}
	plugin, err := filepath.Abs(filepath.Join(filepath.Dir(opts.cleat), "kubectl-cleat"))
	if err != nil {
		return "", err
	}
	rows, err := timeStatusOnBed(apiServer, plugin, opts.rounds)
	if err != nil {
		return "", err
	}
	nettest.AgentProgram = opts.cleatd()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	server := lan.StartAPIServer(apiServer, "--kubelet-preferred-address-types=InternalIP")
	sample := lan.Join(installed)
	sample.StartAgent("--standalone").Await()
	answer := sample.Sh("mkdir /run/net.d; CLEAT_CONF_DIR=/run/net.d CLEAT_BIN_DIR=%s %[1]s/cleat query status", installed)

	kubelet := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { answerExec(w, r, answer) }))
	_ = kubelet.Listener.Close()
	if err := lan.Do(func() (err error) {
		kubelet.Listener, err = net.Listen("tcp", net.JoinHostPort(nettest.LANV4, "10250"))
		return err
	}); err != nil {
		return "", err
	}
	kubelet.TLS = new(tls.Config)
	kubelet.StartTLS()
	defer kubelet.Close()

	log.Print("status: making the cluster")
	if err := nettest.InParallel(statusNodes, func(i int) error {
		name, pods := remote(i).name(), "/api/v1/namespaces/kube-system/pods"
		return errors.Join(
			server.Create(nodesPath, nodeObject(name, netip.MustParseAddr(nettest.LANV4), remote(i).subnet(), nil)),
			server.Create(pods, object{
				"metadata": object{"name": name, "labels": object{"app.kubernetes.io/name": "cleat"}},
				"spec":     object{"nodeName": name, "hostNetwork": true, "containers": []object{{"name": "cleatd", "image": "cleat.invalid/cleat"}}},
			}),
			server.Patch(pods+"/"+name+"/status", object{"status": object{
				"phase": "Running", "containerStatuses": []object{{"name": "cleatd", "state": object{"running": object{}}}},
			}}))
	}); err != nil {
		return "", fmt.Errorf("make the cluster: %w", err)
	}
	log.Print("status: timing")
	var times samples
	for range statusRounds {
		started := time.Now()
		// The sample's doctor may well find a problem, so the exit status says nothing.
		out := lan.Sh("%s --kubeconfig %s status || true", plugin, server.Kubeconfig)
		if times = append(times, time.Since(started)); !strings.Contains(out, fmt.Sprintf("%d of %[1]d ready", statusNodes)) {
			return "", fmt.Errorf("not every node has answered:\n%s", out)
		}
	}
	return table([]string{"`kubectl cleat status`", "ms, median / worst"}, append(rows,
		[]string{fmt.Sprintf("%d simulated nodes, each of which answers after %s", statusNodes, nodeDelay), judged(times, statusTarget)})), nil
}

// timeStatusOnBed returns the row for the test cluster, which runs deploy/cleat.yaml.
func timeStatusOnBed(apiServer, plugin string, rounds int) ([][]string, error) {
	if _, err := os.Stat("/sys/fs/cgroup/memory"); err != nil {
		return [][]string{{"The test cluster", "left out, since it needs cgroup v1"}}, nil
	}
	t := new(nettest.Program)
	defer t.Close()
	b := &bed{dir: t.TempDir(), programs: filepath.Dir(filepath.Dir(apiServer)),
		settings: []string{"BED_NO_CNI=1", "PATH=" + filepath.Dir(plugin) + ":" + os.Getenv("PATH")}}
	if err := b.up(t); err != nil {
		return nil, err
	}
	for _, line := range []string{"import-image dist/cleat-image.tar", "kubectl apply -f deploy/cleat.yaml", "kubectl cleat status --wait"} {
		if _, err := output(b.command(strings.Fields(line)...), untimed); err != nil {
			return nil, err
		}
	}
	times := make(samples, rounds)
	for i := range times {
		if _, err := output(b.command("kubectl", "cleat", "status"), timed(&times[i])); err != nil {
			return nil, err
		}
	}
	return [][]string{{"The test cluster, with 2 nodes", judged(times, bedStatusTarget)}}, nil
}

// answerExec is a kubelet's side of an exec that has no input.
func answerExec(w http.ResponseWriter, r *http.Request, answer string) {
	if _, err := httpstream.Handshake(r, w, []string{"v4.channel.k8s.io"}); err != nil {
		return
	}
	const wanted = 3
	type opened struct {
		httpstream.Stream
		accepted <-chan struct{}
	}
	arriving := make(chan opened, wanted)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, accepted <-chan struct{}) error {
		arriving <- opened{stream, accepted}
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streams := map[string]httpstream.Stream{}
	for range wanted {
		select {
		case one := <-arriving:
			<-one.accepted
			streams[one.Headers().Get("streamType")] = one
		case <-conn.CloseChan():
			return
		}
	}
	time.Sleep(nodeDelay)
	// The command fails if any of this does.
	_, _ = io.WriteString(streams["stdout"], answer)
	_ = json.NewEncoder(streams["error"]).Encode(object{"status": "Success"})
	for _, stream := range streams {
		_ = stream.Close()
	}
	<-conn.CloseChan()
}
