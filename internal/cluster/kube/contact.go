package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

const (
	// probeAfter is how long open watches may be silent before the server is asked whether it is still there.
	probeAfter   = 15 * time.Second
	probeTimeout = 5 * time.Second
	// reopenWithin is time enough to renew a watch, or to list again.
	reopenWithin = 10 * time.Second
)

// contact tracks the time up to which the feeds are known to be current.
type contact struct {
	mu sync.Mutex
	// lastResponse is when the server last sent a change or answered a probe, and probeErr why the last probe failed.
	lastResponse time.Time
	probeErr     error
	feeds        []*feedState
}

// feedState is the state of one feed's watch.
type feedState struct {
	*contact
	path string
	// closedAt is zero while its watch is open. Otherwise currentAt is when the feed was last current, and err why it has no
	// watch, if that is known.
	closedAt, currentAt time.Time
	err                 error
	// missed says that the server has been unreachable since the feed was listed.
	missed bool
}

func (c *contact) track(path string) *feedState {
	c.mu.Lock()
	defer c.mu.Unlock()
	state := &feedState{contact: c, path: path, closedAt: time.Now()}
	c.feeds = append(c.feeds, state)
	return state
}

func (c *contact) forget(state *feedState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.feeds = slices.DeleteFunc(c.feeds, func(other *feedState) bool { return other == state })
}

func (c *contact) noteResponse() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastResponse, c.probeErr = time.Now(), nil
}

// resume notes that the feed's watch is open. A server that has failed a probe can still open one from its cache.
func (s *feedState) resume(listed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.probeErr == nil {
		s.lastResponse = time.Now()
	}
	s.closedAt, s.err, s.missed = time.Time{}, nil, s.missed && !listed
}

// interrupt notes that the feed has no watch, and why if that is known. An expired version is no fault: the feed lists again.
func (s *feedState) interrupt(err error, unreachable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closedAt.IsZero() {
		s.closedAt, s.currentAt = time.Now(), s.lastResponse
	}
	if err != nil && !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) {
		s.err = err
	}
	s.missed = s.missed || unreachable
}

func (s *feedState) missedServer() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.missed
}

// isUnreachable reports whether an error means that the server did not answer, directly or behind a load balancer, rather
// than that it refused.
func isUnreachable(err error) bool {
	refusal, answered := errors.AsType[*apierrors.StatusError](err)
	return err != nil && (!answered || refusal.ErrStatus.Code >= http.StatusInternalServerError)
}

// LastContact returns the time up to which the feeds are known to be current, which is zero until they are listed. The error
// says why they are falling behind, if they are.
func (c *Client) LastContact() (last time.Time, err error) {
	c.contact.mu.Lock()
	defer c.contact.mu.Unlock()
	last, err = c.contact.lastResponse, c.contact.probeErr
	for _, feed := range c.contact.feeds {
		if feed.closedAt.IsZero() {
			continue
		} else if feed.currentAt.Before(last) {
			last = feed.currentAt
		}
		if feed.err != nil {
			err = fmt.Errorf("watch %s: %w", feed.path, feed.err)
		} else if err == nil && time.Since(feed.closedAt) > reopenWithin {
			err = fmt.Errorf("watch %s: the server has not accepted it yet", feed.path)
		}
	}
	return last, err
}

// Probe checks that the server is still there whenever the watches are silent, until ctx ends. It sends nothing while changes
// arrive, nor while no watch is open.
func (c *Client) Probe(ctx context.Context) {
	for pause := probeAfter; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		c.contact.mu.Lock()
		pause = probeAfter - time.Since(c.contact.lastResponse)
		watching := slices.ContainsFunc(c.contact.feeds, func(feed *feedState) bool { return feed.closedAt.IsZero() })
		c.contact.mu.Unlock()
		if pause > 0 {
			continue
		} else if pause = probeAfter; watching {
			c.probe(ctx)
		}
	}
}

func (c *Client) probe(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	// This finds nothing, at the cost of one question to etcd. A server that has lost etcd keeps its watches open.
	err := c.do(ctx, nil, func(client *rest.RESTClient) *rest.Request {
		return get(client, nodesPath, map[string]string{"fieldSelector": "metadata.name=cleat.invalid"})
	})
	if !isUnreachable(err) {
		c.contact.noteResponse()
		return
	}
	c.contact.mu.Lock()
	defer c.contact.mu.Unlock()
	c.contact.probeErr = err
	for _, feed := range c.contact.feeds {
		feed.missed = true
	}
}
