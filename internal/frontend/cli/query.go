package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/doctor"
	"github.com/cleatnet/cleat/internal/ledger"
)

// queryCommand answers kubectl-cleat. A user who may only look can run it, so it takes no flag and no path, and changes nothing.
func queryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: query.Command + " NAME", Short: "Answer a question of `kubectl cleat`", Hidden: true,
		Args: cobra.ExactArgs(1), DisableFlagParsing: true,
	}
	setup := setupFlags(cmd)
	cmd.RunE = withEngine(func(cmd *cobra.Command, args []string, engine *attach.Engine) error {
		engine.Ledger.ReadOnly = true
		q := querier{engine, setup, cmd.InOrStdin(), json.NewEncoder(cmd.OutOrStdout())}
		return q.send(q.answer(query.Name(args[0])))
	})
	return cmd
}

type querier struct {
	engine *attach.Engine
	setup  func() cniconf.Setup
	in     io.Reader
	out    *json.Encoder
}

func (q querier) send(body any, err error) error {
	answer := query.Answer[any]{Body: body}
	if err != nil {
		answer.Error = err.Error()
	}
	return q.out.Encode(answer)
}

func withRequest[T, R any](in io.Reader, answer func(T) (R, error)) (any, error) {
	var request T
	if err := json.NewDecoder(io.LimitReader(in, query.MaxRequestBytes)).Decode(&request); err != nil {
		return nil, fmt.Errorf("read the request, which may have up to %d MiB: %w", query.MaxRequestBytes>>20, err)
	}
	return answer(request)
}

func (q querier) answer(name query.Name) (any, error) {
	switch name {
	case query.Status:
		return q.status(agentapi.SamplePeers)
	case query.Doctor:
		return q.status(agentapi.ProbePeers)
	case query.Attachments:
		return withRequest(q.in, q.attachments)
	case query.Events:
		return withRequest(q.in, q.events)
	case query.Inspect:
		return withRequest(q.in, q.inspect)
	case query.Explain:
		return withRequest(q.in, func(question agentapi.Question) ([]agentapi.Explanation, error) {
			return agentapi.Ask[[]agentapi.Explanation](q.engine.Ledger.RunDir, agentapi.Explain, question, agentapi.Timeout)
		})
	case query.Flows:
		return withRequest(q.in, func(request agentapi.FlowsRequest) (agentapi.Flows, error) {
			return askFlows(agentapi.ListFlows, request)
		})
	case query.FollowFlows:
		return withRequest(q.in, q.followFlows)
	case query.Bundle:
		var archive bytes.Buffer
		setup := q.setup()
		err := doctor.WriteBundle(&archive, q.engine, setup, doctor.Examine(q.engine, setup, agentapi.SamplePeers), release.Name())
		return archive.Bytes(), err
	}
	return nil, fmt.Errorf("this node's Cleat %s has no query %.40q; upgrade it", release.Version, name)
}

// followFlows ends with the input. A runtime leaves a command running after its caller has gone, and keeps reading its output.
func (q querier) followFlows(request agentapi.FlowsRequest) (*agentapi.Flows, error) {
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_, _ = io.Copy(io.Discard, q.in)
	}()
	return nil, followFlows(request, func(flows agentapi.Flows) error {
		select {
		case <-gone:
			return errors.New("the caller has gone")
		default:
			return q.send(flows, nil)
		}
	})
}

// agentTimeout is ample for a request that reads only the agent's memory.
const agentTimeout = 5 * time.Second

func (q querier) status(probe agentapi.Op) (status query.NodeStatus, err error) {
	book := q.engine.Ledger
	status.Version = release.Name()
	// The doctor would wait for such an agent several times over.
	if status.Agent, err = agentapi.Ask[agentapi.Status](book.RunDir, agentapi.GetStatus, nil, agentTimeout); err != nil {
		return status, err
	} else if contact := status.Agent.Contact; contact != nil && !contact.Last.IsZero() {
		status.PolicyLag = time.Since(contact.Last)
	}
	// The doctor's findings say why any of these fails.
	peers, _ := agentapi.AllPeers(book, agentTimeout)
	sessions, _ := agentapi.Sessions(book, agentTimeout)
	status.Ranges, _ = agentapi.Ask[[]agentapi.Range](book.RunDir, agentapi.ListRanges, nil, agentTimeout)
	for _, peer := range peers {
		switch peer.State {
		case agentapi.Routed:
			status.RoutedPeers++
		case agentapi.Refused:
			status.RefusedPeers++
		case agentapi.Self:
		}
	}
	for _, session := range sessions {
		if session.State == agentapi.Established {
			status.SessionsUp++
		}
	}
	status.SessionsDown = len(sessions) - status.SessionsUp
	for _, f := range doctor.Examine(q.engine, q.setup(), probe) {
		status.Findings = append(status.Findings, query.Finding{Level: string(f.Level), Topic: f.Topic, Message: f.Message, Fix: f.Fix})
	}
	return status, nil
}

func rowOf(object any, at time.Time, cells []string) query.Row {
	row := query.Row{Time: at, Cells: cells}
	_ = json.Unmarshal(cni.JSON(object), &row.Object) // Each is a struct.
	return row
}

func (q querier) attachments(scope query.Scope) (rows []query.Row, err error) {
	list, err := q.engine.ListAnswering()
	for _, a := range list {
		if a.Record == nil {
			err = errors.Join(err, errors.New(a.Evidence))
		} else if scope.Namespace == "" || scope.Namespace == a.Pod.Namespace {
			rows = append(rows, rowOf(a, a.Created, attachmentCells(a)))
		}
	}
	return rows, err
}

func (q querier) events(scope query.Scope) (rows []query.Row, _ error) {
	events, err := doctor.RedactedEvents(q.engine.Ledger)
	events = slices.DeleteFunc(events, func(e ledger.Event) bool {
		return scope.Namespace != "" && e.ContainerID != "" && e.Pod.Namespace != scope.Namespace ||
			scope.Within > 0 && time.Since(e.Time) > scope.Within
	})
	if scope.Last > 0 {
		events = events[max(0, len(events)-scope.Last):]
	}
	for _, e := range events {
		rows = append(rows, rowOf(e, e.Time, eventCells(e)))
	}
	return rows, err
}

func (q querier) inspect(what string) (rows []query.Row, _ error) {
	all, err := inspect(q.engine, q.setup(), what)
	for _, one := range all {
		var text strings.Builder
		err = errors.Join(err, printInspected(&text, []inspected{one}))
		rows = append(rows, rowOf(one, time.Time{}, strings.Split(strings.TrimSpace(text.String()), "\n")))
	}
	return rows, err
}
