package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
)

const (
	maxRequestBytes = 8 << 20
	// maxCalls bounds the memory that a burst of pods can take. The rest wait in the socket's queue.
	maxCalls    = 512
	callTimeout = time.Minute
)

func (a *agent) serveSocket(ctx context.Context) error {
	path := agentapi.SocketPath(a.ledger.RunDir)
	_ = os.Remove(path) // This agent holds the lock, so it is a dead one's.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return fmt.Errorf("open the agent's socket: %w", err)
	}
	a.running.Go(func() { <-ctx.Done(); _ = listener.Close() })
	go serveCalls(ctx, listener, a.answer)
	return os.Chmod(path, 0o600)
}

type answerer func(context.Context, agentapi.Request) (any, error)

func serveCalls(ctx context.Context, listener *net.UnixListener, answer answerer) {
	for slots := make(chan struct{}, maxCalls); ctx.Err() == nil; {
		conn, err := listener.AcceptUnix()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // Descriptors may have run out.
			continue
		}
		slots <- struct{}{}
		go func() { serveCall(ctx, conn, answer); <-slots }()
	}
}

func serveCall(ctx context.Context, conn *net.UnixConn, answer answerer) {
	defer conn.Close()
	var request agentapi.Request
	var result any
	err := errors.Join(conn.SetDeadline(time.Now().Add(callTimeout)), json.NewDecoder(io.LimitReader(conn, maxRequestBytes)).Decode(&request), requireRoot(conn))
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, min(cmp.Or(request.Patience, callTimeout), callTimeout))
		defer cancel()
		result, err = answer(ctx, request)
	}
	_ = json.NewEncoder(conn).Encode(agentapi.Reply(result, err)) // The caller may have given up.
}

func requireRoot(conn *net.UnixConn) error {
	var caller *unix.Ucred
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { caller, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if err == nil && (caller == nil || caller.Uid != 0) {
		err = errors.New("cleatd answers only root")
	}
	return err
}

func (a *agent) answer(ctx context.Context, request agentapi.Request) (any, error) {
	switch request.Op {
	case agentapi.GetStatus:
		return a.status(), nil
	case agentapi.ListPeers, agentapi.ProbePeers:
		return a.peers(ctx, request.Op == agentapi.ProbePeers)
	case agentapi.Admit:
		return with(request, func(tag string) (nothing, error) { return nothing{}, a.enforcer.admit(ctx, tag) })
	case agentapi.Explain:
		return with(request, a.enforcer.explain)
	case agentapi.ListDrops:
		return with(request, func(asked agentapi.DropsRequest) ([]agentapi.Drop, error) { return a.enforcer.listDrops(ctx, asked) })
	case agentapi.PingDHCP, agentapi.AdvanceDHCP:
		return a.renewer.answer(ctx, request)
	case agentapi.GetMultiNetwork:
		return a.secondary.settings(), nil
	default:
		return a.questions.answer(ctx, request)
	}
}
