package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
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

// socket is where the plugins and the commands reach the agent.
type socket struct {
	listener *net.UnixListener
	path     string
	file     fs.FileInfo
}

// openSocket answers calls until the socket is closed. The caller holds the lock that makes a file at the path a dead agent's.
func openSocket(ctx context.Context, path string, answer answerer) (*socket, error) {
	_ = os.Remove(path)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, fmt.Errorf("open the agent's socket: %w", err)
	}
	listener.SetUnlinkOnClose(false)
	s := &socket{listener: listener, path: path}
	if s.file, err = os.Stat(path); err == nil {
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("open the agent's socket: %w", err)
	}
	go serveCalls(ctx, listener, answer)
	return s, nil
}

// deleted reports whether the path no longer leads to this socket.
func (s *socket) deleted() bool {
	current, _ := os.Stat(s.path)
	return !os.SameFile(s.file, current)
}

// close leaves a successor's socket alone.
func (s *socket) close() {
	if !s.deleted() {
		_ = os.Remove(s.path)
	}
	_ = s.listener.Close()
}

type answerer func(context.Context, agentapi.Request) (any, error)

func serveCalls(ctx context.Context, listener *net.UnixListener, answer answerer) {
	for slots := make(chan struct{}, maxCalls); ctx.Err() == nil; {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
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
		ctx, cancel := context.WithTimeout(ctx, min(cmp.Or(request.Timeout, callTimeout), callTimeout))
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
	if a.enforcer == nil && slices.Contains([]agentapi.Op{agentapi.Admit, agentapi.Explain, agentapi.ListDrops}, request.Op) {
		return nil, a.notEnforcing()
	}
	switch request.Op {
	case agentapi.GetStatus:
		return a.status(), nil
	case agentapi.ListPeers, agentapi.ProbePeers:
		return a.peers(ctx, request.Op == agentapi.ProbePeers)
	case agentapi.Admit:
		return with(request, func(tag string) (nothing, error) { return nothing{}, a.enforcer.admit(ctx, tag) })
	case agentapi.Explain:
		return with(request, func(question agentapi.Question) ([]agentapi.Explanation, error) {
			return a.enforcer.explain(ctx, question)
		})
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
