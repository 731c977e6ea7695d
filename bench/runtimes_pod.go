package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	bedScript    = "test/bed/cluster.sh"
	bedPods      = "http://bed/api/v1/namespaces/default/pods"
	answeringPod = `{"metadata": {"name": %[1]q}, "spec": {"nodeName": %[2]q, "containers": [{"name": "web", "image": "bed.local/busybox:1",
		"ports": [{"containerPort": 80, "hostPort": %[3]d}], "command": ["nc", "-ll", "-p", "80", "-e", "echo", "-n", %[1]q]}]}}`
)

// bed is the cluster of test/bed.
type bed struct {
	dir, programs, plugins string
	api                    http.Client
	// underlay is the network that joins the nodes.
	underlay *nettest.Namespace
	lastPort int
	// settings are more variables for the bed.
	settings []string
}

// measurePodStart gives one worker Cleat and the other the reference plugins, with the same configuration.
// The pods stay, so that no teardown runs beside a start.
func measurePodStart(t nettest.TB, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, the start of a pod is left out of this run.**", err
	} else if _, err := os.Stat("/sys/fs/cgroup/memory"); err != nil {
		return "**The test bed needs cgroup v1, so the start of a pod is left out of this run.**", nil
	}
	// The bed is no child of this process, so an interrupt must lead to the clean-up.
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGINT, unix.SIGTERM)
	defer stop()
	b := &bed{dir: t.TempDir(), programs: filepath.Dir(filepath.Dir(apiServer)), plugins: opts.reference, lastPort: 20000}
	if err := b.up(t); err != nil {
		return "", err
	} else if _, err := output(b.command("node-exec", "n1", filepath.Join(installed, "cleat"), "install", "--replace"), untimed); err != nil {
		return "", err
	}
	markdown, err := race("A Kubernetes pod, from its creation to the first answer on its host port", opts.rounds,
		contender{"Cleat", func() (time.Duration, error) { return b.startPod(ctx, "n1", "172.30.0.11") }},
		contender{"Reference plugins", func() (time.Duration, error) { return b.startPod(ctx, "n2", "172.30.0.12") }})
	if err != nil {
		return "", err
	}
	listed, err := output(b.command("node-exec", "n1", "/opt/cni/bin/cleat", "ps"), untimed)
	if err == nil && !strings.Contains(string(listed), "default/web-") {
		err = fmt.Errorf("the pods of n1 are not on Cleat:\n%s", listed)
	}
	return markdown, err
}

func (b *bed) command(args ...string) *exec.Cmd {
	cmd := exec.Command(bedScript, args...)
	cmd.Env = append(os.Environ(), "BED_DIR="+b.dir, "BED_K8S="+b.programs, "BED_CNI="+b.plugins, "BED_TTL=900")
	cmd.Env = append(cmd.Env, b.settings...)
	return cmd
}

// up starts the cluster, and a proxy to its API that ends with it. A kubectl for each pod would take longer than its network.
func (b *bed) up(t nettest.TB) error {
	t.Cleanup(func() { _ = b.command("down").Run() })
	if _, err := output(b.command("up"), untimed); err != nil {
		return err
	}
	record, err := os.ReadFile(filepath.Join(b.dir, "pid", "bed"))
	if err != nil {
		return fmt.Errorf("find the bed's network: %w", err)
	}
	pid, _, _ := strings.Cut(string(record), " ")
	b.underlay = nettest.OpenNamespace(t, "/proc/"+pid+"/ns/net")
	socket := filepath.Join(b.dir, "api.sock")
	proxy := b.command("kubectl", "proxy", "--accept-hosts=^bed$", "--unix-socket="+socket)
	if err := proxy.Start(); err != nil {
		return fmt.Errorf("start kubectl proxy: %w", err)
	}
	go func() { _ = proxy.Wait() }()
	b.api.Timeout = timeout
	b.api.Transport = &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }}
	nettest.Eventually(t, "kubectl proxy", func() bool {
		_, err := body(b.api.Get(bedPods))
		return err == nil
	})
	return nil
}

func (b *bed) startPod(ctx context.Context, node, address string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	b.lastPort++
	name := "web-" + strconv.Itoa(b.lastPort)
	start := time.Now()
	if _, err := body(b.api.Post(bedPods, "application/json", strings.NewReader(fmt.Sprintf(answeringPod, name, node, b.lastPort)))); err != nil {
		return 0, fmt.Errorf("create pod %s: %w", name, err)
	}
	if err := b.awaitAnswer(ctx, net.JoinHostPort(address, strconv.Itoa(b.lastPort)), name); err != nil {
		return 0, fmt.Errorf("reach pod %s: %w", name, err)
	}
	took := time.Since(start)
	// The kubelet looks once a second, and its report must not fall into the next pod's time.
	return took, poll(ctx, 50*time.Millisecond, func() bool {
		pod, _ := body(b.api.Get(bedPods + "/" + name))
		return strings.Contains(pod, `"phase":"Running"`)
	})
}

func (b *bed) awaitAnswer(ctx context.Context, address, want string) error {
	return b.underlay.Do(func() error {
		return poll(ctx, 5*time.Millisecond, func() bool {
			conn, err := net.DialTimeout("tcp", address, 20*time.Millisecond)
			if err != nil {
				return false
			}
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(timeout))
			answer, _ := io.ReadAll(conn)
			return string(answer) == want
		})
	})
}

func poll(ctx context.Context, pause time.Duration, done func() bool) error {
	for !done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		time.Sleep(pause)
	}
	return nil
}

func body(answer *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer answer.Body.Close()
	text, err := io.ReadAll(answer.Body)
	if err == nil && answer.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s: %s", answer.Status, text)
	}
	return string(text), err
}
