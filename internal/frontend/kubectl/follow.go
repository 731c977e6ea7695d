package kubectl

import (
	"bytes"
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

// followFlows prints the nodes' connections until ctx ends. It finds an agent again after that has restarted.
func (s *session) followFlows(ctx context.Context, agents []agent, request agentapi.FlowsRequest) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var printing sync.Mutex
	merger := traffic.NewLiveMerger()
	following, failing := map[string]bool{}, map[string]string{}
	report := func(f *failure) {
		if failing[f.Node] != f.Error && ctx.Err() == nil {
			_ = s.reportFailures([]failure{*f})
		}
		failing[f.Node] = f.Error
	}
	follow := func(a agent) {
		f := s.streamFlows(ctx, a, request, func(flows agentapi.Flows) {
			printing.Lock()
			defer printing.Unlock()
			if delete(failing, a.node); flows.Skipped > 0 {
				s.notef("%s: %s on %s came too fast to be shown", program, display.Count(flows.Skipped, "event"), a.node)
			}
			merger.Add(flows.Records, time.Now())
		})
		printing.Lock()
		defer printing.Unlock()
		delete(following, a.node)
		report(f)
	}
	for searched := (time.Time{}); ; {
		printing.Lock()
		if len(following) < len(agents) && time.Since(searched) > 5*time.Second {
			if !searched.IsZero() {
				if found, err := s.agents(ctx); err == nil {
					agents = found
				}
			}
			for _, a := range slices.DeleteFunc(slices.Clone(agents), func(a agent) bool { return following[a.node] }) {
				following[a.node] = true
				go follow(a)
			}
			searched = time.Now()
		}
		ready := merger.Take(time.Now())
		printing.Unlock()
		for _, record := range ready {
			if err := s.printLive(record); err != nil {
				return err
			}
		}
		if !pause(ctx, 100*time.Millisecond) {
			return nil
		}
	}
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
		handle(answer.Body)
	}
}
