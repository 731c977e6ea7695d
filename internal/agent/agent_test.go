package agent_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// greeter is a whole feature, with a flag, a socket call, a metric, and a job that gates readiness and reads the snapshot.
type greeter struct{ greeting string }

const greet agentapi.Op = "greet"

func (g *greeter) Flags(flags *agent.Flags) {
	flags.StringVar(&g.greeting, "greeting", "hello", "the `word` to greet with")
	flags.Check(func() error { return agent.Within("--greeting's length", len(g.greeting), 1, 10) })
}

func (g *greeter) Setup(a *agent.Agent) error {
	greetings := a.Metrics().NewCounter(prometheus.CounterOpts{Name: "greetings_total", Help: "Names that were greeted."})
	a.Handle(greet, agent.WithBody(func(_ context.Context, name string) (string, error) {
		greetings.Inc()
		return g.greeting + " " + name, nil
	}))
	job := a.AddJob(&agent.Job{Name: "greeter", Every: time.Hour, Required: true, Round: func(context.Context) error {
		if a.Snapshot().Wanted == nil {
			return agent.Waiting("a node")
		}
		return nil
	}})
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Wanted != before.Wanted {
			job.Wake()
		}
	})
	a.AddTask(agent.Task{Run: job.Run})
	return nil
}

// setup is a feature with no flags.
type setup func(*agent.Agent)

func (setup) Flags(*agent.Flags)           {}
func (s setup) Setup(a *agent.Agent) error { s(a); return nil }

// useLedger gives the test's agents a ledger of their own, and returns its run directory.
func useLedger(t *testing.T) string {
	// The path of t.TempDir can be too long for a socket.
	dir, err := os.MkdirTemp("", "agent") //nolint:usetesting
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	t.Setenv("CLEAT_STATE_DIR", dir+"/state")
	t.Setenv("CLEAT_RUN_DIR", dir+"/run")
	return dir + "/run"
}

// start serves the features. stop ends the agent unless that has ended itself, and returns what Serve did.
func start(t *testing.T, args []string, features ...agent.Feature) (a *agent.Agent, stop func() error) {
	t.Helper()
	a, err := agent.New(args, io.Discard, features...)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- a.Serve(ctx) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-done
	})
	t.Cleanup(func() { _ = stop() })
	return a, stop
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

// get returns the status line and the body, or "" if nothing answers.
func get(port, path string) string {
	response, err := http.Get("http://127.0.0.1:" + port + path)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.Status + "\n" + string(body)
}

func TestAFeatureDeclaresItsFlags(t *testing.T) {
	var help strings.Builder
	if _, _ = agent.New([]string{"--help"}, &help, new(greeter)); !strings.Contains(help.String(), "-greeting word") {
		t.Errorf("the help lacks the flag:\n%s", help.String())
	}
	t.Setenv("FLANNELD_GREETING", "much too long a greeting")
	if _, err := agent.New(nil, io.Discard, new(greeter)); err == nil || !strings.Contains(err.Error(), "24 is not between 1 and 10") {
		t.Errorf("got %v, want the check to refuse the variable's value", err)
	}
}

func TestAFeatureRunsThroughTheRunner(t *testing.T) {
	runDir, port := useLedger(t), freePort(t)
	publish := make(chan *ledger.Node)
	publisher := setup(func(a *agent.Agent) {
		a.AddTask(agent.Task{Run: func(ctx context.Context) error {
			select {
			case node := <-publish:
				a.Publish(func(s *agent.Snapshot) { s.Wanted = node })
			case <-ctx.Done():
			}
			return nil
		}})
	})
	a, stop := start(t, []string{"--standalone", "--greeting=ahoy", "--healthz-ip=127.0.0.1", "--healthz-port=" + port}, new(greeter), publisher)

	eventually(t, "the job is why the node is not ready", func() bool {
		return get(port, "/readyz") == "503 Service Unavailable\ngreeter: waiting for a node\n"
	})
	if answer, err := agentapi.Ask[string](runDir, greet, "sailor", time.Minute); answer != "ahoy sailor" {
		t.Errorf("the call returned %q, %v", answer, err)
	}
	if _, err := agentapi.Ask[string](runDir, greet, 7, time.Minute); err == nil || !strings.Contains(err.Error(), "the request greet") {
		t.Errorf("a body of the wrong type returned %v", err)
	}
	if _, err := agentapi.Ask[any](runDir, agentapi.GetPod, nil, time.Minute); !errors.Is(err, agentapi.ErrNoCluster) {
		t.Errorf("a call that needs Kubernetes returned %v", err)
	}

	before := a.Snapshot()
	publish <- &ledger.Node{MTU: 1450}
	eventually(t, "the node is ready", func() bool { return a.Snapshot().Ready })
	if got := get(port, "/readyz"); got != "200 OK\ncleatd is ready\n" {
		t.Errorf("/readyz is %q", got)
	}
	if before.Wanted != nil || before.Ready {
		t.Errorf("an earlier snapshot has changed: %+v", before)
	}
	metrics := strings.Split(get(port, "/metrics"), "\n")
	for _, series := range []string{"greetings_total 1", "cleat_ready 1", `cleat_sync_failures_total{job="greeter"} 0`} {
		if !slices.Contains(metrics, series) {
			t.Errorf("/metrics lacks %s", series)
		}
	}

	if err := stop(); !errors.Is(err, context.Canceled) {
		t.Errorf("Serve returned %v", err)
	}
	if _, err := os.Stat(agentapi.SocketPath(runDir)); err == nil {
		t.Error("the socket is left behind")
	}
}

func TestStepsRunInOrderAndATaskStopsTheAgent(t *testing.T) {
	useLedger(t)
	steps, failure := make(chan string, 10), errors.New("it cannot go on")
	a, err := agent.New([]string{"--standalone"}, io.Discard, setup(func(a *agent.Agent) {
		a.Publish(func(s *agent.Snapshot) { s.Validating = true })
		a.OnStart(func() error { steps <- "start"; return nil })
		a.OnStop(func() { steps <- "stop" })
		a.AddTask(agent.Task{Run: func(context.Context) error { steps <- "work"; return failure }})
		a.AddTask(agent.Task{OnStandby: true, BeforeValidation: true, Run: func(ctx context.Context) error {
			steps <- "validate"
			a.Publish(func(s *agent.Snapshot) { s.Validating = false })
			<-ctx.Done()
			steps <- "return"
			return nil
		}})
	}), setup(func(*agent.Agent) { steps <- "setup" }))
	if err != nil {
		t.Fatal(err)
	}
	if err := a.Serve(t.Context()); !errors.Is(err, failure) {
		t.Errorf("Serve returned %v", err)
	}
	close(steps)
	var got []string
	for step := range steps {
		got = append(got, step)
	}
	if want := []string{"setup", "start", "validate", "work", "return", "stop"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// tracker is a feature that keeps running true while a task of it runs.
func tracker(running *atomic.Bool, task agent.Task) setup {
	task.Run = func(ctx context.Context) error {
		running.Store(true)
		<-ctx.Done()
		running.Store(false)
		return nil
	}
	return func(a *agent.Agent) { a.AddTask(task) }
}

func TestOnlyTheActiveAgentRunsItsTasks(t *testing.T) {
	useLedger(t)
	var active, onStandby, preferredActive atomic.Bool
	start(t, []string{"--standalone"}, tracker(&active, agent.Task{}), tracker(&onStandby, agent.Task{OnStandby: true}))
	eventually(t, "the only agent runs both tasks", func() bool { return active.Load() && onStandby.Load() })

	_, stopPreferred := start(t, []string{"--standalone"}, tracker(&preferredActive, agent.Task{}), setup(func(a *agent.Agent) {
		a.Publish(func(s *agent.Snapshot) { s.AnswersPlugins = true })
	}))
	eventually(t, "the preferred agent has taken over", preferredActive.Load)
	if active.Load() || !onStandby.Load() {
		t.Errorf("on standby, the ordinary task runs: %t, and the other: %t", active.Load(), onStandby.Load())
	}
	_ = stopPreferred()
	eventually(t, "the first agent is active again", active.Load)
}

func TestADeletedSocketComesBack(t *testing.T) {
	runDir := useLedger(t)
	a, _ := start(t, []string{"--standalone"})
	answers := func() bool {
		_, err := agentapi.Ask[agentapi.Status](runDir, agentapi.GetStatus, nil, time.Minute)
		return err == nil
	}
	eventually(t, "the agent answers", answers)
	if err := os.Remove(agentapi.SocketPath(runDir)); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the agent answers again, and has told the features", func() bool { return answers() && a.Snapshot().SocketsRestored == 1 })
}

func TestCostlyRequestsDoNotPileUp(t *testing.T) {
	const calls, mayWait = 100, 64
	release, results := make(chan struct{}), make(chan error, calls)
	handle := agent.Limited(1, func(context.Context, agentapi.Request) (any, error) {
		<-release
		return "done", nil
	})
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	for range calls {
		go func() {
			_, err := handle(ctx, agentapi.Request{Op: greet})
			results <- err
		}()
	}
	for refused := range calls - 1 {
		if refused == calls-mayWait {
			giveUp()
		}
		select {
		case err := <-results:
			if err == nil {
				t.Fatal("a call has run beside the first")
			}
		case <-time.After(30 * time.Second):
			t.Fatalf("only %d calls were refused", refused)
		}
	}
	close(release)
	if err := <-results; err != nil {
		t.Errorf("the call that ran: %v", err)
	}
}
