package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/kubectl/traffic"
)

// follower is one run of flows --follow.
type follower struct {
	*session
	request agentapi.FlowsRequest

	// mutex is also held while printing. So a slow reader holds the nodes back, and they count what it misses.
	mutex     sync.Mutex
	merger    *traffic.LiveMerger
	following map[string]bool
	// failing has each node's last error, until it answers again.
	failing map[string]string
	// answered says that some node ever has.
	answered bool
}

// followFlows prints the nodes' connections until ctx ends. It fails if no node answers at the start.
func (s *session) followFlows(ctx context.Context, agents []agent, request agentapi.FlowsRequest) error {
	names, err := s.nodeAddresses(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	rest := splitFilter(agents, &request)
	f := &follower{session: s, request: request, merger: traffic.NewLiveMerger(), following: map[string]bool{}, failing: map[string]string{}}
	go f.keepFollowing(ctx, agents)
	for err == nil && pause(ctx, 100*time.Millisecond) {
		f.mutex.Lock()
		err = failIf(!f.answered && len(f.failing) >= len(agents))
		for _, record := range f.merger.Take(time.Now()) {
			if !rest.Matches(&record) {
				continue
			} else if s.output == "" || s.wide() {
				names.Name(&record)
			}
			err = cmp.Or(err, s.printLive(record))
		}
		f.mutex.Unlock()
	}
	return err
}

// keepFollowing finds an agent again soon after that has restarted, and a new node within a minute.
func (f *follower) keepFollowing(ctx context.Context, agents []agent) {
	for searched := time.Now(); ; {
		f.mutex.Lock()
		for _, a := range agents {
			if !f.following[a.node] {
				f.following[a.node] = true
				go f.follow(ctx, a)
			}
		}
		f.mutex.Unlock()
		for complete := true; complete && time.Since(searched) < time.Minute; {
			if !pause(ctx, 3*time.Second) {
				return
			}
			f.mutex.Lock()
			complete = !slices.ContainsFunc(agents, func(a agent) bool { return !f.following[a.node] })
			f.mutex.Unlock()
		}
		if found, err := f.agents(ctx); err == nil {
			agents = found
		}
		searched = time.Now()
	}
}

func (f *follower) follow(ctx context.Context, a agent) {
	stopped := f.streamFlows(ctx, a, f.request, func(flows agentapi.Flows) {
		f.mutex.Lock()
		defer f.mutex.Unlock()
		if f.answered = true; f.failing[a.node] != "" {
			f.notef("%s: %s answers again. What it has seen meanwhile is not shown.", program, a.node)
		}
		if delete(f.failing, a.node); flows.Skipped > 0 {
			f.notef("%s: %s on %s came too fast to be shown", program, display.Count(flows.Skipped, "event"), a.node)
		}
		f.merger.Add(flows.Records, time.Now())
	})
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if delete(f.following, a.node); f.failing[a.node] != stopped.Error && ctx.Err() == nil {
		_ = f.reportFailures([]failure{*stopped})
	}
	f.failing[a.node] = stopped.Error
}

func (s *session) printLive(record agentapi.FlowRecord) error {
	switch {
	case s.output == "json":
		return json.NewEncoder(s.out).Encode(record)
	case s.output == "yaml":
		fmt.Fprintln(s.out, "---")
	case s.wide():
		fmt.Fprint(s.out, display.Escape(record.Node), "  ")
	}
	return s.print(record, func() error { return display.FlowLine(s.out, record) })
}

// streamFlows passes a node's answers to handle, and returns why they have stopped.
func (s *session) streamFlows(ctx context.Context, a agent, request agentapi.FlowsRequest, handle func(agentapi.Flows)) *failure {
	if f := s.away(a); f != nil {
		return f
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	encoded, _ := json.Marshal(request) // Nothing in it can fail to encode.
	// The query goes on for as long as its input is open.
	open, closer := io.Pipe()
	defer closer.Close()
	answers, stdout := io.Pipe()
	defer answers.Close()
	go func() {
		stdout.CloseWithError(s.exec(ctx, a.container(), []string{query.Command, string(query.FollowFlows)},
			io.MultiReader(bytes.NewReader(encoded), open), stdout))
	}()
	// A node answers every second, so a silent one has gone.
	silence := time.AfterFunc(s.timeout, func() { stdout.CloseWithError(fmt.Errorf("no answer within %s", s.timeout)) })
	defer silence.Stop()
	for decoder := json.NewDecoder(answers); ; silence.Reset(s.timeout) {
		var answer query.Answer[agentapi.Flows]
		if err := decoder.Decode(&answer); err != nil {
			return s.failureOf(a, err)
		} else if answer.Error != "" {
			return &failure{Node: a.node, Error: answer.Error}
		}
		silence.Stop()
		handle(answer.Body)
	}
}
