package etcd

import (
	"context"
	"errors"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// login signs calls with a user's token, instead of the client library. The library sends its stale token along when it asks
// for a new one, which etcd 3.4 refuses, so it never recovers from an expiry or a restart.
type login struct {
	user, password string
	token          atomic.Pointer[string]
}

const authenticate = "/etcdserverpb.Auth/Authenticate"

// renew gets a token. It is empty where etcd asks for no password.
func (l *login) renew(ctx context.Context, conn *grpc.ClientConn) error {
	var answer etcdserverpb.AuthenticateResponse
	err := conn.Invoke(ctx, authenticate, &etcdserverpb.AuthenticateRequest{Name: l.user, Password: l.password},
		&answer, grpc.WaitForReady(true))
	if err != nil && !errors.Is(rpctypes.Error(err), rpctypes.ErrAuthNotEnabled) {
		return err
	}
	l.token.Store(&answer.Token)
	return nil
}

func (l *login) sign(ctx context.Context) context.Context {
	if token := *l.token.Load(); token != "" {
		return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token)
	}
	return ctx
}

func (l *login) call(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if method == authenticate {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	if l.token.Load() != nil {
		err := invoke(l.sign(ctx), method, request, reply, conn, options...)
		if why := rpctypes.Error(err); !errors.Is(why, rpctypes.ErrInvalidAuthToken) &&
			!errors.Is(why, rpctypes.ErrAuthOldRevision) && !errors.Is(why, rpctypes.ErrUserEmpty) {
			return err
		}
	}
	if err := l.renew(ctx, conn); err != nil {
		return err
	}
	return invoke(l.sign(ctx), method, request, reply, conn, options...)
}

// stream always gets a new token, since a stream would learn of a stale one too late.
func (l *login) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if err := l.renew(ctx, conn); err != nil {
		return nil, err
	}
	return open(l.sign(ctx), desc, conn, method, options...)
}
